"""Settles the output projection where the config calls it tied, on which transformers 4 and 5 differ.

Version 4 uses the embedding, whatever lm_head the file holds, and scales a tied T5's logits. Version 5 keeps
an lm_head that differs, calls every T5 tied, and records the scaling in scale_decoder_outputs.
"""

from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.families.family import HEAD, Tensors, saver_of
from t5_export.sources.notes import Notes

_TIED, _SCALED = "tie_word_embeddings", "scale_decoder_outputs"


def as_its_author_ran_it(
    tensors: Tensors, config: Config, saved_with: JsonConfig | None, notes: Notes
) -> Tensors:
    """Drops a stale head, and leaves the scaling in `config`. A head that copies the table is gone already.

    `saved_with` is the config that lay beside the weights. Without one they are a state_dict(), whose head
    was in use.
    """
    has_two_heads = config.says_tied and HEAD in tensors
    if has_two_heads and notes.is_overruled(config.path, _TIED):
        config.values[_TIED] = False
    elif has_two_heads and saved_with and saver_of(saved_with) < (5,) and _SCALED not in saved_with.values:
        if saver_of(saved_with) or _TIED in saved_with.written_keys | config.written_keys:
            notes.append(
                f"The config ties the output projection to the embedding, so {tensors[HEAD].label} is left "
                "out, as transformers 4 leaves it out. To export that head instead, pass "
                f"--ignore_setting={_TIED}."
            )
            tensors = {name: tensor for name, tensor in tensors.items() if name != HEAD}
        else:
            what = f"whether the embedding or {tensors[HEAD].label}, which differs, is the output projection"
            config.values[_TIED] = notes.ask(what, _TIED, False)
    if not has_two_heads and () < saver_of(config) < (5,):
        config.values.pop(_SCALED, None)  # Version 4 copies it from version 5's file, and never reads it.
    config.values.setdefault(_SCALED, config.says_tied)
    config.taken.add(_SCALED)
    return tensors
