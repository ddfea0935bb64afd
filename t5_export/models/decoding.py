"""Decoding settings as users and checkpoints give them: in layers, each with gaps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from t5_export.errors import InputError
from t5_export.models import language_names
from t5_export.runtime.api.chat import ChatTemplate
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import Languages
from t5_export.runtime.api.limits import MAX_CHOICES, MAX_LENGTH
from t5_export.runtime.api.options import (
    ONNX_ONLY,
    TABLE,
    OptionRole,
    Options,
    Policy,
    overlaid,
    spaced_prefix,
)

_DEFAULT_LENGTH_PENALTY = {"mesh": 0.6, "transformers": 1.0}
_DOCUMENT_LENGTH = 16_384  # The longest input that LongT5 was trained on.
_POLICY_RANGES = {
    "max_input_length": (1, MAX_LENGTH),
    "decode_length_constant": (0, MAX_LENGTH),
    "beam_size_limit": (1, 1024),
    "n_best_limit": (1, 1024),
    "decode_length_limit": (1, MAX_LENGTH),
}


# No adapter is a default: a row that names none gets the base model.
_SETTINGS = tuple(
    name
    for name in (*TABLE, *(field.name for field in dataclasses.fields(Policy)))
    if name not in ("defaults", "adapter", "adapters")
)

if TYPE_CHECKING:
    Decoding: TypeAlias = Any
else:
    Decoding = dataclasses.make_dataclass(
        "Decoding", [(name, Any, None) for name in _SETTINGS], frozen=True, kw_only=True
    )
    Decoding.__module__ = __name__
    Decoding.__doc__ = "An export's defaults and limits. None leaves a setting to the checkpoint's config."


def given(decoding: Decoding) -> dict[str, Any]:
    return {name: value for name, value in vars(decoding).items() if value is not None}


def of_policy(policy: Policy) -> Decoding:
    """The settings that give this policy again, whatever the checkpoint's own are."""
    fields = vars(policy) | vars(policy.defaults)
    fields["choices"] = policy.choices or None
    return Decoding(**{name: fields[name] for name in _SETTINGS})


def as_meant(chosen: Decoding) -> Decoding:
    """What a user typed, mended. A checkpoint's own prefix, or a stored one, is never changed."""
    prefixes = {"prefix": chosen.prefix, "summary_prefix": chosen.summary_prefix}
    return dataclasses.replace(
        chosen, **{name: spaced_prefix(x) for name, x in prefixes.items() if isinstance(x, str)}
    )


def overlay(chosen: Decoding, fallback: Decoding) -> Decoding:
    """`chosen`, with its gaps filled from `fallback`, which gives way as an export's defaults do."""
    return Decoding(**given(fallback) | overruled(given(fallback), given(chosen)) | given(chosen))


def overruled(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """What becomes of the settings that `earlier` chose or implied, where `later` rules them out."""

    def numbers(settings: Mapping[str, Any]) -> dict[str, Any]:  # `resolve` refuses whatever else they are.
        return {name: x for name, x in settings.items() if name in TABLE and isinstance(x, int | float)}

    # What neither says may yet come from the checkpoint, so it bounds nothing.
    unset = Options(beam_size=MAX_LENGTH, max_decode_length=MAX_LENGTH)
    before, chosen = overlaid(unset, numbers(earlier)), numbers(later)
    if isinstance(limit := later.get("decode_length_limit"), int):
        chosen.setdefault("max_decode_length", min(before.max_decode_length, max(limit, 1)))
    # A contradiction within `earlier` that `later` has no part in is a mistake, and stays to be reported.
    contested = ["min_decode_length", "max_decode_length"] * ("max_decode_length" in chosen)
    if any(TABLE[name].role in (OptionRole.SEARCH, OptionRole.CUT) for name in chosen.keys() - {"n_best"}):
        contested += ["temperature", "beam_size", "n_best"]
    after = overlaid(before, chosen)
    changes = {
        name: getattr(after, name)
        for name in contested
        if getattr(after, name) != (old := getattr(before, name))
        and (name in earlier or old != getattr(unset, name))
    }
    if (
        earlier.get("beam_scoring")
        and later.get("beam_scoring", earlier["beam_scoring"]) != earlier["beam_scoring"]
    ):
        changes["length_penalty"] = None  # It means another thing there.
    return {name: value for name, value in changes.items() if name not in later}


def resolve(decoding: Decoding, max_positions: int | None = None, reads_documents: bool = False) -> Policy:
    """Fills the remaining gaps with the built-in defaults and checks the whole."""
    fixed = given(decoding)
    per_row = {name: fixed.pop(name) for name in TABLE if name in fixed}
    for name, (low, high) in _POLICY_RANGES.items():
        if name in fixed and not (isinstance(fixed[name], int) and low <= fixed[name] <= high):
            raise InputError(f"{name} must be a whole number from {low} to {high}, not {fixed[name]!r}.")
    if "choices" in fixed:
        fixed["choices"] = _checked_choices(fixed["choices"])
    if "sequence_bias" in fixed:
        fixed["sequence_bias"] = _checked_bias(fixed["sequence_bias"])
    if not decoding.languages and (decoding.source_language or decoding.target_language):
        fixed["languages"] = labels = language_names.labelled(
            decoding.source_language, decoding.target_language
        )
        per_row |= {"source_language": labels.pairs[0].source, "target_language": labels.pairs[0].target}
    choices = fixed.pop("choices", ())
    lengths: dict = {"max_input_length": _DOCUMENT_LENGTH} if reads_documents else {}
    policy = Policy(**lengths | (_fitting(decoding, max_positions) if max_positions else {}) | fixed)
    if not isinstance(policy.clean_up_spaces, bool):
        raise InputError(f"clean_up_spaces must be True or False, not {policy.clean_up_spaces!r}.")
    if policy.beam_scoring not in tuple(_DEFAULT_LENGTH_PENALTY):
        raise InputError(f"beam_scoring must be 'mesh' or 'transformers', not {policy.beam_scoring!r}.")
    if not isinstance(policy.chat, ChatTemplate | None):
        raise InputError("a model's chat template comes from its checkpoint.\nEdit its chat_template.jinja.")
    if not isinstance(policy.languages, Languages):
        raise InputError(
            "a model's languages come from its checkpoint.\nSet source_language and target_language."
        )
    for name in ("prefix", "summary_prefix"):
        if not isinstance(fixed.get(name, ""), str):
            raise InputError(f"{name} must be text, not {fixed[name]!r}.")
    if not isinstance(policy.decode_length_multiplier, int | float) or policy.decode_length_multiplier < 0:
        raise InputError("decode_length_multiplier must be a number of at least 0.")
    length = per_row.get("max_decode_length")
    if "decode_length_limit" not in fixed and isinstance(length, int) and length <= MAX_LENGTH:
        policy = dataclasses.replace(policy, decode_length_limit=max(policy.decode_length_limit, length))
    built_in = {
        "length_penalty": _DEFAULT_LENGTH_PENALTY[policy.beam_scoring],
        "max_decode_length": policy.decode_length_limit,
        "truncate": decoding.max_input_length is not None,
    }
    try:
        defaults = policy.options(built_in | per_row)
    except OptionError as error:
        raise InputError(f"{error}.") from error
    if choices and (rules := [name for name in ("target_prefix", *ONNX_ONLY) if getattr(defaults, name)]):
        raise InputError(f"choices leave no room for {rules[0]}.\nLeave one of the two out.")
    return dataclasses.replace(policy, defaults=defaults, choices=choices)


def _fitting(decoding: Decoding, max_positions: int) -> dict:
    """The default limits of a model that reads only so many tokens. Refuses lengths beyond that."""
    for name in ("max_input_length", "max_decode_length", "min_decode_length", "decode_length_limit"):
        length = getattr(decoding, name)
        if isinstance(length, int | float) and length > max_positions:
            raise InputError(
                f"{name} is {length}, but the model has positions for only {max_positions} tokens.\n"
                f"Choose at most {max_positions}."
            )
    return {
        "max_input_length": min(max_positions, MAX_LENGTH),
        "decode_length_limit": min(max_positions, Policy.decode_length_limit),
    }


def _checked_choices(choices: object) -> tuple[str, ...]:
    if not isinstance(choices, list | tuple) or not all(isinstance(x, str) and x for x in choices):
        raise InputError(f"choices must be a list of texts, not {choices!r:.80}.\nRepeat --choice for each.")
    if len(choices) == 1 or not len(set(choices)) == len(choices) <= MAX_CHOICES or "\t" in "".join(choices):
        raise InputError(f"choices must be 2 to {MAX_CHOICES} different texts without tabs.")
    return tuple(choices)


def _checked_bias(pairs: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    """As in transformers, the last bias of a sequence is the one that counts."""

    def is_pair(pair: Any) -> bool:
        match pair:
            case [[_, *_] as ids, int() | float() as bias]:
                return all(type(token) is int and token >= 0 for token in ids) and bias < math.inf
        return False

    if not isinstance(pairs, list | tuple) or not all(map(is_pair, pairs)):
        raise InputError(f"sequence_bias must be a list of [ids, bias] pairs, not {pairs!r:.80}.")
    return tuple({tuple(ids): float(bias) for ids, bias in pairs}.items())
