"""Keeps a LoRA apart from its base: reads it as if to merge it, and notes what then differs."""

import dataclasses
import math

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor
from t5_export.models.text import Adapter, LowRank, Seq2SeqModel, cannot_stay_apart
from t5_export.runtime.description.architecture import Role
from t5_export.runtime.text.vocabulary import SpecialTokens, Vocabulary
from t5_export.sources.formats import hub
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface import lora
from t5_export.sources.huggingface.weights import Converted, same_values
from t5_export.system import files


@dataclasses.dataclass(frozen=True)
class _Update:
    merged: lora.Merged
    scale: float  # What the reader folds into the matrix, such as BART's 1 / sqrt(d_kv).

    def __call__(self) -> LowRank:
        down, up, gain = self.merged.apart()
        return LowRank(down.T, up.T * self.scale, gain)


def apart(name: str, base: Seq2SeqModel, merged: Seq2SeqModel) -> Adapter:
    ours, theirs = base.architecture, merged.architecture
    if (theirs.vocab_size, theirs.source_vocab_size) != (ours.vocab_size, ours.source_vocab_size):
        raise cannot_stay_apart(name, merged, "token table")
    if dataclasses.replace(theirs, tied=ours.tied) != ours:  # A LoRA on a tied head unties it.
        raise cannot_stay_apart(name, merged, "pooling" if theirs.pooling != ours.pooling else "architecture")
    if _without_decoding(merged.vocabulary) != _without_decoding(base.vocabulary):
        raise cannot_stay_apart(name, merged, "tokenizer")
    updates, copies = {}, []
    for own_name, spec in theirs.tensors().items():
        base_name = ours.head_name if own_name == theirs.head_name else own_name
        own, original = merged.tensors[own_name], base.tensors[base_name]
        if spec.role not in (Role.MATRIX, Role.TOKEN_TABLE):
            copies += [base_name] * (not same_values(own, original))
            continue
        assert isinstance(own.load, Converted) and own.load.original
        if isinstance(update := own.load.original.load, lora.Merged):
            updates[base_name] = _Update(update, own.load.stored.scale)
        if not same_values(_beneath(own), _beneath(original)):
            what = "token table" if spec.role is Role.TOKEN_TABLE else f"copy of {own.load.stored.name}"
            raise cannot_stay_apart(name, merged, what)
    kept = [merged.tensors[x] for x in copies] + [
        x for own in updates.values() for x in (own.merged.down, own.merged.up)
    ]
    # A hundred adapters then share one copy of the tokenizer's tables.
    vocabulary = dataclasses.replace(base.vocabulary, special=merged.vocabulary.special)
    return Adapter(
        dataclasses.replace(merged, vocabulary=vocabulary),
        updates,
        tuple(copies),
        4 * sum(math.prod(x.shape) for x in kept),
    )


def require_adapter(name: str, location: str) -> None:
    if not files.exists(location) and (not hub.is_name(location) or hub.doubt_about(location)):
        raise InputError(f"{location} does not exist.\nGive the adapter {name} a directory or a hub name.")
    if not Folder(location).find(lora.CONFIG_NAME):
        raise InputError(
            f"{location} has no {lora.CONFIG_NAME}, so it cannot be the adapter {name}.\n"
            "Name a directory that PEFT's save_pretrained() wrote. A whole model needs an export of its own."
        )


def _beneath(matrix: LazyTensor) -> LazyTensor:
    """The matrix as transformers stores it, without any LoRA."""
    assert isinstance(matrix.load, Converted) and (stored := matrix.load.original)
    return stored.load.base if isinstance(stored.load, lora.Merged) else stored


def _without_decoding(vocabulary: Vocabulary) -> Vocabulary:
    """Less the special tokens that a generation config sets."""
    special = vocabulary.special
    return dataclasses.replace(vocabulary, special=SpecialTokens(special.pad, special.unknown, special.end))
