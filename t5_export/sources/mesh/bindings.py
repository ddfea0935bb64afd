"""The gin names that t5 users already know, and what they say about decoding."""

from collections.abc import Iterable
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog
from t5_export.models.decoding import Decoding
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.notes import Notes

# Earlier releases of t5 had these, and configs written by them still do.
_REMOVED = (
    "configurable_vocabulary",
    "get_sentencepiece_model_path",
    "maybe_print_dataset",
    "num_parallel_calls",
    "train_model",
    "ByteVocabulary",
    "SentencePieceVocabulary",
    "Vocabulary",
)

_DECODE = {
    "beam_size": "beam_size",
    "alpha": "length_penalty",
    "temperature": "temperature",
    "sampling_keep_top_k": "top_k",
    "max_decode_length": "max_decode_length",
    "decode_length_multiplier": "decode_length_multiplier",
    "decode_length_constant": "decode_length_constant",
}
_SIDES = {"inputs": "max_input_length", "targets": "max_decode_length"}
_NO_TOP_K = -1
_SAMPLE = {"temperature": "temperature", "sampling_keep_top_k": "top_k", "max_steps": "max_decode_length"}
# No export varies these, so any other value would be ignored.
_FIXED_IN_SAMPLING = {"never_end": False, "stop_at_token": SpecialTokens.end, "bos_id": SpecialTokens.start}


def is_upstream_name(binding: Binding) -> bool:
    """Whether t5, T5X or Mesh-TF knows the name. Arguments are checked where an export honours them."""
    if not binding.argument:
        return binding.name in catalog.macro_names()
    if binding.configurable in (*_REMOVED, "T5Config") or _is_honoured(binding):
        return True
    found = catalog.find(binding.selector)
    if binding.configurable in ("decode", "sample_autoregressive", "run", "MtfModel"):
        return any(binding.argument in configurable.defaults for configurable in found)
    return bool(found)


def _is_honoured(binding: Binding) -> bool:
    """These set any model's decoding, so they work where t5 and Mesh-TF are not installed."""
    if _is_sequence_length(binding):
        return binding.selector in ("run", "utils.run", "MtfModel")
    return binding.selector == "Bitransformer.decode" and binding.argument in _DECODE


def is_sampling(binding: Binding) -> bool:
    """Whether the binding shapes sampling, which an export never inherits from a checkpoint.

    t5's predict() and export() bind their own temperature on every call, so a recorded one decides nothing.
    """
    if binding.configurable == "sample_autoregressive":
        return binding.argument != "max_steps"
    return binding.configurable == "decode" and binding.argument in ("temperature", "sampling_keep_top_k")


def decoding_bindings(bindings: Iterable[Binding]) -> list[Binding]:
    """What `bindings`, whose macros are expanded, say in `Decoding`'s words. Values are not checked."""
    lengths, sampled, decoded = [], [], []
    for binding in bindings:
        if _is_sequence_length(binding):
            value = binding.value
            sides = value if isinstance(value, dict) else dict.fromkeys(_SIDES, value)
            lengths += [_translated(binding, name, sides.get(side)) for side, name in _SIDES.items()]
        elif binding.configurable == "decode" and binding.argument in _DECODE:
            decoded.append(_translated(binding, _DECODE[binding.argument], binding.value))
        elif binding.configurable == "sample_autoregressive":
            if binding.argument in _SAMPLE:
                sampled.append(_translated(binding, _SAMPLE[binding.argument], binding.value))
            elif binding.value != _FIXED_IN_SAMPLING.get(binding.argument, binding.value):
                raise InputError(
                    f"{binding.location}: an export cannot honour {binding}.\n"
                    "Remove it. To hold back the end token, set Decoding.min_decode_length."
                )
    # Bitransformer.decode hands its own values to sample_autoregressive, so they come last.
    chosen: dict[str, Binding] = {}
    for layer in (lengths, sampled, decoded):
        last = {binding.argument: binding for binding in layer}
        chosen |= {name: binding for name, binding in last.items() if binding.value is not None}
    return list(chosen.values())


def is_usable(translated: Binding) -> bool:
    """A config may also give a value by a call into t5's code, or by a macro that it does not define."""
    if translated.argument in _SIDES.values():
        return type(translated.value) is int and translated.value > 0
    return type(translated.value) in (int, float)


def decoding_from(bindings: Iterable[Binding], notes: Notes) -> Decoding:
    translated = decoding_bindings(bindings)
    for binding in (binding for binding in translated if not is_usable(binding)):
        value = f"{binding.value!r:.80}"
        if binding.argument in _SIDES.values():
            notes.append(
                f"{binding.location}: ignored {value}, so nothing is cut at that {binding.argument}."
            )
        else:
            why = f"to {value}, which is no plain number"
            notes.cannot_apply(binding.location, [binding.argument], why, "Then a flag or gin can set it.")
    return Decoding(**{b.argument: b.value for b in translated if is_usable(b)})


def _is_sequence_length(binding: Binding) -> bool:
    return binding.configurable in ("run", "MtfModel") and binding.argument == "sequence_length"


def _translated(binding: Binding, name: str, value: Any) -> Binding:
    if name == "top_k" and value == _NO_TOP_K:
        value = 0
    return Binding("", "Decoding", name, value, binding.location)
