"""The models that have a vocabulary: T5 and its relatives, and those that only Mesh-TF can run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from t5_export.errors import InputError
from t5_export.models import decoding as decoding_rules
from t5_export.models.base import Shape, SourceModel
from t5_export.models.decoding import Decoding
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.limits import MAX_LENGTH, PREFIX_TOO_LONG, PREFIX_UNKNOWN, check_choices
from t5_export.runtime.api.options import Policy
from t5_export.runtime.description.architecture import Architecture
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.runtime.text.vocabulary import SpecialTokens

_OWN_TO_AN_ADAPTER = ("defaults", "sequence_bias", "decode_length_limit")  # Of a policy's fields.


@dataclasses.dataclass(frozen=True)
class MeshRecipe:
    """What the real Mesh-TF needs to build a checkpoint's model again."""

    checkpoint: str  # The prefix of its files.
    gin_config: str  # Only what builds the model: no import, task, path or decoding setting.
    model_type: str
    variables: Mapping[str, Shape] = dataclasses.field(repr=False)  # The weights, by their own names.
    vocab_size: int  # Rows of the embedding table.
    # The vocabulary as seqio takes it: the file before sentinels are added (None is bytes), and how many.
    sentencepiece_model: bytes | None = dataclasses.field(repr=False)
    extra_ids: int
    module_imports: tuple[str, ...] = ()  # The user's own, where the config names layers from them.


@dataclasses.dataclass(frozen=True)
class TextModel(SourceModel):
    family: ClassVar[str] = "t5"

    vocabulary: Vocabulary
    decoding: Decoding  # Starts as the source's own settings.
    mesh: MeshRecipe | None
    # An oracle reads the source's settings by itself. It is told only what the user chose, and which of
    # the source's settings the user chose to ignore.
    chosen: Decoding = dataclasses.field(default=Decoding(), kw_only=True)
    declined_settings: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def policy(self) -> Policy:
        return decoding_rules.resolve(self.decoding)

    def with_decoding(self, decoding: Decoding) -> Self:
        combined = decoding_rules.overlay(decoding, self.decoding)
        model = dataclasses.replace(
            self, decoding=combined, chosen=decoding_rules.overlay(decoding, self.chosen)
        )
        policy, tokenizer = model.policy, Tokenizer(self.vocabulary)
        _require_room_for_input(policy, tokenizer)
        if self.vocabulary.masks_unknown and (lacking := tokenizer.unknown_characters(policy.prefix)):
            raise InputError(
                f"the vocabulary lacks {lacking!r}, so no input could be read.\nChange --prefix."
            )
        _require_distinct_choices(policy, tokenizer)
        _require_writable_start(policy, tokenizer, self.vocabulary.special)
        # It travels with the vocabulary, so that every target's tokenizer has it.
        vocabulary = dataclasses.replace(self.vocabulary, cleans_up_spaces=policy.clean_up_spaces)
        return dataclasses.replace(model, vocabulary=vocabulary)

    def describe(self) -> dict[str, Any]:
        return {
            "architecture": None,
            "vocabulary": {
                "convention": self.vocabulary.convention,
                "size": self.vocabulary.size,
                "unknown_id": self.vocabulary.special.unknown,
                "sha256": self.vocabulary.digest(),
            },
            "decoding": dataclasses.asdict(self.policy),
            "mesh_gin_config": self.mesh and self.mesh.gin_config,
        }


class LowRank(NamedTuple):
    """With it, a matrix gives gain * (x @ matrix) + x @ down @ up."""

    down: np.ndarray
    up: np.ndarray
    gain: np.ndarray | None  # DoRA's, for each output.


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A fine-tune that shares its base's matrices and token tables. Names are the base's tensors'."""

    model: "Seq2SeqModel"  # As it would be exported merged.
    updates: Mapping[str, Callable[[], LowRank]]
    copies: tuple[str, ...]  # The small tensors of which `model` has its own, such as biases and norms.
    stored_bytes: int  # Roughly, in float32.


@dataclasses.dataclass(frozen=True)
class Seq2SeqModel(TextModel):
    """Every graph and the NumPy pass can compute it. Its tensors are those of `architecture.tensors()`."""

    architecture: Architecture
    # A smaller model that guesses this one's tokens. It changes the time, and never the answer.
    draft: "Seq2SeqModel | None" = dataclasses.field(default=None, kw_only=True)
    adapters: Mapping[str, Adapter] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def policy(self) -> Policy:
        reads_documents = all(layer.window for layer in self.architecture.encoder.layers)
        base = decoding_rules.resolve(self.decoding, self.architecture.max_positions, reads_documents)
        own = {name: x.model.policy for name, x in self.adapters.items()}
        return dataclasses.replace(
            base,
            adapters=tuple(dataclasses.replace(x.defaults, adapter=name) for name, x in own.items()),
            decode_length_limit=max(x.decode_length_limit for x in (base, *own.values())),
        )

    @property
    def base(self) -> Self:
        return dataclasses.replace(self, adapters={})

    def with_adapters_decoding(self, decodings: Mapping[str, Decoding]) -> Self:
        adapters, shared = {}, self.base.policy
        for name, adapter in self.adapters.items():
            own = adapter.model.with_decoding(decodings[name])
            for setting, value in vars(own.policy).items():
                if setting not in _OWN_TO_AN_ADAPTER and value != getattr(shared, setting):
                    raise cannot_stay_apart(name, own, "chat template" if setting == "chat" else setting)
            adapters[name] = dataclasses.replace(adapter, model=own)
        return dataclasses.replace(self, adapters=adapters)

    def with_decoding(self, decoding: Decoding) -> Self:
        if decoding.choices and not self.architecture.decoder_layers:
            raise InputError(f"{self.source.location} has no decoder to rank with.\nLeave --choice out.")
        model, size = TextModel.with_decoding(self.base, decoding), self.architecture.vocab_size
        if beyond := [token for ids, _ in model.policy.sequence_bias for token in ids if token >= size]:
            raise InputError(f"sequence_bias has the id {beyond[0]}, and the model has only {size} ids.")
        model = dataclasses.replace(model, adapters=self.adapters)
        return model.with_adapters_decoding(dict.fromkeys(self.adapters, decoding))

    def describe(self) -> dict[str, Any]:
        draft = {"draft": self.draft.source.location} if self.draft else {}
        adapters = {
            name: {"location": x.model.source.location, "sequence_bias": x.model.policy.sequence_bias}
            for name, x in self.adapters.items()
        }
        described = super().describe() | {"architecture": dataclasses.asdict(self.architecture)}
        return described | draft | ({"adapters": adapters} if adapters else {})


@dataclasses.dataclass(frozen=True)
class MeshOnlyModel(TextModel):
    """No `Architecture` describes it. Its tensors go by the checkpoint's own names."""

    mesh: MeshRecipe
    reason: str  # Such as "it has talking heads".


def cannot_stay_apart(name: str, merged: Seq2SeqModel, what: str) -> InputError:
    return InputError(
        f"the adapter {name} has its own {what}, so it cannot share an export with its base.\n"
        f"Export it merged, on its own: give --weights={merged.source.location} in place of --adapter."
    )


def _require_room_for_input(policy: Policy, tokenizer: Tokenizer) -> None:
    # A prefix's last space usually becomes part of the input's first token.
    taken = len(tokenizer.encode(policy.prefix.rstrip(" "), MAX_LENGTH)[0]) + policy.languages.has_tokens
    if taken >= policy.max_input_length:
        what = "the prefix and the special tokens" if policy.prefix else "the special tokens"
        raise InputError(
            f"{what} take {taken} tokens and max_input_length is {policy.max_input_length}, so the model "
            "would never see its input.\nRaise --max_input_length, or shorten --prefix."
        )


def _require_distinct_choices(policy: Policy, tokenizer: Tokenizer) -> None:
    if not policy.choices:
        return
    ids = [tokenizer.encode(text, MAX_LENGTH, is_target=True)[0] for text in policy.choices]
    if (longest := max(map(len, ids)) + policy.languages.has_tokens) > policy.decode_length_limit:
        raise InputError(
            f"a choice has {longest} tokens, and decode_length_limit is {policy.decode_length_limit}.\n"
            "Shorten it, or raise Decoding.decode_length_limit."
        )
    unknown = [tokenizer.has_unknown(own, is_target=True) for own in ids]
    try:
        check_choices(policy.choices, ids, unknown, tokenizer.ends_targets)
    except OptionError as error:
        raise InputError(f"{error}.") from error


def _require_writable_start(policy: Policy, tokenizer: Tokenizer, special: SpecialTokens) -> None:
    if not policy.defaults.target_prefix:
        return
    ids = tokenizer.output_start(policy.defaults.target_prefix, special)
    if tokenizer.has_unknown(ids, is_target=True):
        raise InputError(f"{PREFIX_UNKNOWN}.")
    if len(ids) >= policy.defaults.max_decode_length:
        raise InputError(f"{PREFIX_TOO_LONG.format(length=len(ids))}.")


def require_seq2seq(model: SourceModel) -> Seq2SeqModel:
    if isinstance(model, MeshOnlyModel):
        raise InputError(
            f"only Mesh-TF itself can run {model.source.location}, because {model.reason}.\n"
            "Export it as a float SavedModel with --engine=estimator."
        )
    assert isinstance(model, Seq2SeqModel)
    return model
