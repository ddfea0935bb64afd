"""Reads config.json, and accounts for each of its keys."""

import dataclasses
import re
from collections.abc import Sequence

from t5_export.errors import InputError
from t5_export.runtime.description.architecture import Architecture, InvalidSpec, WeightSpec
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface import families
from t5_export.sources.huggingface.families.family import Stored, Tensors, saver_of
from t5_export.sources.notes import Notes

_NEWEST_KNOWN = (5, 27)  # The tables of settings were compared with this release of transformers.
# Keys that cannot change an answer, by the reason. Each is a regular expression.
_HARMLESS = {
    "only training reads it": r".*dropout.*|.*layerdrop|init_std|initializer_\w+|gradient_checkpointing",
    "it says where the model came from": r"_.*|transformers_\w+|finetuning_task|unsloth_\w+",
    "it chooses how to compute, and not what": r"use_cache|output_\w+|return_dict\w*|(torch_)?dtype"
    r"|torchscript|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward|attn_implementation|remove_invalid_values",
    "only a classifier reads it": r"id2label|label2id|num_labels|problem_type",
    "only pipeline() reads it, and generate() does not": r"task_specific_params|prefix",
    "the model's class overrules it": r"is_encoder_decoder|is_decoder|add_cross_attention"
    r"|cross_attention_hidden_size|sep_token_id",
    "the tensors show it": r"tie_word_embeddings|vocab_size",
    "the tokenizer's reader takes it": r"tokenizer_class",
}
# The parts of an `Architecture` that no shape shows.
_UNSEEN = ("activation", "norm_epsilon", "logit_cap")
_UNSEEN_IN_A_LAYER = ("num_heads", "buckets", "rotary", "window", "cap", "global_block")
_REFUSED = {
    "pruned_heads": "some of its heads are pruned",
    "tie_encoder_decoder": "its decoder shares the encoder's weights",
}


class Config(JsonConfig):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.family = family = families.family_of(self)
        self.values |= {
            name: self.take(alias) for alias, name in family.aliases.items() if alias in self.values
        }
        self.values |= {key: value for key, value in family.defaults.items() if key not in self.written_keys}
        self.values.setdefault("tie_word_embeddings", False)  # A null, which transformers takes for false.
        if task := re.search(r"For(\w+Classification|QuestionAnswering|CausalLM)", families.classes_of(self)):
            raise InputError(
                f"{path} describes a {family.title} with a head for {task[1]}, which does not turn one text "
                "into another.\nExport a model for conditional generation, or a T5EncoderModel."
            )
        if "quantization_config" in self.values:
            raise InputError(
                f"{path} describes a model that is quantized already.\n"
                "Export its float weights, with --quantize for a small export."
            )
        for key, meaning in _REFUSED.items():
            if self.take(key):
                raise InputError(f"{path} sets {key}: {meaning}.\nSuch a model cannot be exported.")

    @property
    def says_tied(self) -> bool:
        return self.flag("tie_word_embeddings")

    @property
    def says_stacks_share(self) -> bool:
        """Whether the encoder and the decoder must read one token table. Only Marian has a key for it."""
        return self.flag("share_encoder_decoder_embeddings", self.says_tied)

    @property
    def summary_prefix(self) -> str | None:
        """What transformers' summarization pipeline puts before a text, if the checkpoint names that task."""
        match self.values.get("task_specific_params"):
            case {"summarization": {"prefix": str(prefix)}}:
                return prefix
            case {"summarization": _}:
                return ""
        return None

    def architecture(self, tensors: Tensors, notes: Notes) -> Architecture:
        try:
            return self.family.architecture(self, tensors, notes)
        except InvalidSpec as error:
            raise InputError(f"{self.path}: {error}.\nIs it this model's config?") from error

    def stored(self, spec: WeightSpec, architecture: Architecture) -> Stored:
        found, scale = self.family.stored(spec, architecture), self.family.folded_scale
        return dataclasses.replace(found, scale=scale(self, spec)) if scale else found

    def require_same_model(self, other: "Config", tensors: Tensors) -> None:
        """`other` was saved with the weights that are to run under this config."""
        ours, theirs = (_unseen(config, config.architecture(tensors, Notes())) for config in (self, other))
        differing = list(dict.fromkeys(key[0] for key, x in ours.items() if theirs.get(key, x) != x))
        if self.says_tied and not other.says_tied:
            differing.append("tie_word_embeddings")
        if differing:
            raise InputError(
                f"{other.path} and {self.path} differ in {', '.join(differing)}.\n"
                "Export the directory of the weights itself, if need be with the base model as --vocabulary."
            )

    def report_the_rest(self, notes: Notes) -> None:
        """Call it last, when every reader has taken its keys."""
        notes.cannot_apply(
            self.path,
            ["auto_map"] if self.take("auto_map") else [],
            "which names code of the model's own, and a checkpoint's code is never run",
            f"That gives a plain {self.family.title}, as transformers loads it without trust_remote_code.",
        )
        report_unread(self, [*_HARMLESS.values(), *self.family.unread_keys], notes)


def report_unread(settings: JsonConfig, harmless: Sequence[str], notes: Notes) -> None:
    """transformers keeps any key that it is given, and reads only its own. A later release may have more."""
    parts = settings.with_sections()
    if saver_of(settings) > _NEWEST_KNOWN:
        for part in parts:
            part.stop_at_unknown(harmless, notes)
    elif unknown := dict.fromkeys(key for part in parts for key in part.unknown_keys(harmless)):
        notes.append(f"{settings.path} sets {', '.join(unknown)}, which transformers does not read either.")


def _unseen(config: Config, architecture: Architecture) -> dict[tuple[str, ...], object]:
    """By each setting's name and then its place."""
    found: dict[tuple[str, ...], object] = {(key,): getattr(architecture, key) for key in _UNSEEN}
    for stack in architecture.stacks:
        found["embedding_scale", stack] = architecture.stack(stack).embedding_scale
        for number, layer in enumerate(architecture.stack(stack).layers):
            found |= {(key, stack, str(number)): getattr(layer, key) for key in _UNSEEN_IN_A_LAYER}
    for name, spec in architecture.tensors().items():
        found["the scale of attention", name] = config.stored(spec, architecture).scale
    return found
