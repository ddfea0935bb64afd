"""Turns what transformers' `generate()` would do unasked into an export's defaults and special tokens."""

import dataclasses
import re
from typing import Any

from t5_export.errors import InputError
from t5_export.models.decoding import Decoding
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.api.options import CUTS
from t5_export.runtime.description.architecture import Architecture
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.generation_file import (
    APPLIED,
    DEFAULT_MAX_LENGTH,
    NOT_APPLIED,
    NOT_APPLIED_IN_SAMPLING,
    changed,
)
from t5_export.sources.notes import Notes


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    decoding: Decoding
    special: SpecialTokens


def read(
    settings: JsonConfig, config: Config, architecture: Architecture, special: SpecialTokens, notes: Notes
) -> GenerationConfig:
    """`special` holds the tokenizer's own ids."""
    if not architecture.decoder_layers:
        return GenerationConfig(Decoding(beam_scoring="transformers"), special)
    beyond_us = NOT_APPLIED | (NOT_APPLIED_IN_SAMPLING if settings.flag("do_sample") else {})
    notes.cannot_apply(settings.path, changed(settings, beyond_us), "which an export cannot apply")
    stops = settings.take("early_stopping")
    decoding = Decoding(
        **_lengths(settings, architecture.max_positions or MAX_LENGTH, notes),
        **(_sampling(settings, notes) if settings.flag("do_sample") else _search(settings)),
        length_penalty=settings.number("length_penalty"),
        early_stopping=stops if stops == "never" else settings.flag("early_stopping"),
        repetition_penalty=settings.number("repetition_penalty"),
        no_repeat_ngram_size=settings.whole("no_repeat_ngram_size", least=0),
        encoder_no_repeat_ngram_size=settings.whole("encoder_no_repeat_ngram_size", least=0),
        sequence_bias=_sequence_bias(settings),
        beam_scoring="transformers",
    )
    return GenerationConfig(
        decoding, _special_tokens(settings, config, special, architecture.vocab_size, notes)
    )


def _lengths(settings: JsonConfig, most_tokens: int, notes: Notes) -> dict[str, Any]:
    # max_length and min_length count the start token. The cut-off at 20 is nobody's choice.
    total = settings.whole("max_length", DEFAULT_MAX_LENGTH, least=2)
    longest = settings.whole("max_new_tokens", None if total == DEFAULT_MAX_LENGTH else total - 1)
    shortest = settings.whole("min_new_tokens", max(settings.whole("min_length", 0, 0) - 1, 0), 0)
    if longest and longest > most_tokens:
        notes.append(
            f"{settings.path} allows {longest} new tokens, and the model can write only {most_tokens}."
        )
        longest = most_tokens
    return {"min_decode_length": min(shortest, longest or most_tokens) or None, "max_decode_length": longest}


def _search(settings: JsonConfig) -> dict[str, Any]:
    beams = settings.whole("num_beams")
    results = min(settings.whole("num_return_sequences", 1), beams or 1)
    return {"beam_size": beams, "n_best": results if results > 1 else None}


def _sampling(settings: JsonConfig, notes: Notes) -> dict[str, Any]:
    if settings.whole("num_beams", 1) > 1:
        notes.cannot_apply(
            settings.path,
            ["do_sample"],
            "together with num_beams, and an export cannot sample within a beam search",
            "To sample without beams, pass --ignore_setting=num_beams instead.",
        )
    if settings.number("temperature", 1) <= 0:
        raise settings.refuse("temperature", "above 0 where do_sample is true")
    results = settings.whole("num_return_sequences", 1)
    return {
        **{key: settings.number(key, APPLIED[key]) for key in ("temperature", *CUTS) if key != "top_k"},
        "top_k": settings.whole("top_k", APPLIED["top_k"], least=0),
        "n_best": results if results > 1 else None,
    }


def _sequence_bias(settings: JsonConfig) -> Any:
    pairs = settings.take("sequence_bias") or None
    if isinstance(pairs, dict):  # Saving turns each tuple of ids into text, such as "(7, 12)".
        return [([int(token) for token in re.findall(r"-?\d+", ids)], bias) for ids, bias in pairs.items()]
    return pairs


def _special_tokens(
    settings: JsonConfig, config: Config, special: SpecialTokens, size: int, notes: Notes
) -> SpecialTokens:
    def ids(source: JsonConfig, key: str) -> tuple[int, ...]:
        return _checked_ids(source, key, source.take(key, []), size)

    starts = (
        ids(settings, "decoder_start_token_id")
        or ids(config, "decoder_start_token_id")
        or ids(settings, "bos_token_id")
        or (notes.ask("which token the decoder starts from", "decoder_start_token_id", special.pad),)
    )
    stops = ids(settings, "eos_token_id") or ids(config, "eos_token_id") or (special.end,)
    if not isinstance(bad_words := settings.take("bad_words_ids", []), list):
        raise settings.refuse("bad_words_ids", "a list of lists of ids")
    words = [_checked_ids(settings, "bad_words_ids", word, size) for word in bad_words]
    # transformers never lets bad_words_ids ban an end token.
    banned = [word for word in words if word and not (len(word) == 1 and word[0] in stops)]
    suppressed = _known_ids(settings, "suppress_tokens", size)
    forced_first, forced_last = ids(settings, "forced_bos_token_id"), ids(settings, "forced_eos_token_id")
    if both := {*suppressed} & {*forced_first, *forced_last}:
        raise InputError(
            f"{settings.path} both forces and suppresses the id {min(both)}.\nDrop one of the two."
        )
    return dataclasses.replace(
        special,
        start=starts[0],
        stops=stops,
        forced_first=forced_first[0] if forced_first else None,
        forced_last=forced_last,
        banned=tuple(dict.fromkeys([*banned, *((token,) for token in suppressed)])),
        banned_first=_known_ids(settings, "begin_suppress_tokens", size),
        renormalizes=settings.flag("renormalize_logits", False),
    )


def _known_ids(settings: JsonConfig, key: str, size: int) -> tuple[int, ...]:
    """To suppress an id that the model lacks does nothing."""
    return tuple(
        token for token in _checked_ids(settings, key, settings.take(key, []), 2**31) if token < size
    )


def _checked_ids(settings: JsonConfig, key: str, value: Any, size: int) -> tuple[int, ...]:
    listed = value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < size for token in listed):
        raise settings.refuse(key, f"made of ids from 0 to {size - 1}")
    return tuple(listed)
