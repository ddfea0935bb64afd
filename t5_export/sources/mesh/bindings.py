"""The gin names that t5 users already know, and what they say about decoding."""

from collections.abc import Iterable
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog
from t5_export.models.decoding import Decoding
from t5_export.sources.formats.gin_syntax import Binding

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
_SAMPLE = {"temperature": "temperature", "sampling_keep_top_k": "top_k", "max_steps": "max_decode_length"}
# No export varies these, so any other value would be ignored.
_FIXED_IN_SAMPLING = {"never_end": False, "stop_at_token": 1, "bos_id": 0}


def is_upstream_name(binding: Binding) -> bool:
    """Whether t5 or Mesh-TF knows the name. Arguments are checked where an export would honour them."""
    if not binding.argument:
        return binding.name in catalog.macro_names()
    if binding.configurable in _REMOVED:
        return True
    found = catalog.find(binding.selector)
    if binding.configurable in ("decode", "sample_autoregressive", "run", "MtfModel"):
        return any(binding.argument in configurable.defaults for configurable in found)
    return bool(found)


def is_sampling(binding: Binding) -> bool:
    """Whether the binding shapes sampling, which an export never inherits from a checkpoint."""
    if binding.configurable == "sample_autoregressive":
        return binding.argument != "max_steps"
    return binding.configurable == "decode" and binding.argument in ("temperature", "sampling_keep_top_k")


def decoding_from(bindings: Iterable[Binding]) -> Decoding:
    """The settings that `bindings`, whose macros are expanded, choose. As in gin, the last one wins."""
    lengths: dict[str, Any] = {}
    sampled: dict[str, Any] = {}
    decoded: dict[str, Any] = {}
    for binding in bindings:
        if binding.configurable in ("run", "MtfModel") and binding.argument == "sequence_length":
            lengths |= _lengths(binding)
        elif binding.configurable == "decode" and binding.argument in _DECODE:
            decoded[_DECODE[binding.argument]] = _number(binding)
        elif binding.configurable == "sample_autoregressive":
            if binding.argument in _SAMPLE:
                sampled[_SAMPLE[binding.argument]] = _number(binding)
            elif binding.value != _FIXED_IN_SAMPLING.get(binding.argument, binding.value):
                raise InputError(
                    f"{binding.location}: an export cannot honour {binding}.\n"
                    "Remove it. To hold back the end token, set Decoding.min_decode_length."
                )
    # Bitransformer.decode hands its own values to sample_autoregressive, so they come last.
    layers = (lengths, sampled, decoded)
    settings = {name: value for layer in layers for name, value in layer.items() if value is not None}
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    return Decoding(**settings)


def _number(binding: Binding) -> Any:
    if isinstance(binding.value, bool) or not isinstance(binding.value, int | float | None):
        raise InputError(f"{binding.location}: {binding.name} must be a number, not {binding.value!r:.80}.")
    return binding.value


def _lengths(binding: Binding) -> dict[str, Any]:
    value = binding.value
    lengths = value if isinstance(value, dict) else {"inputs": value, "targets": value}
    chosen = {"max_input_length": lengths.get("inputs"), "max_decode_length": lengths.get("targets")}
    if not all(length is None or (type(length) is int and length > 0) for length in chosen.values()):
        raise InputError(
            f"{binding.location}: {binding.name} cannot be {value!r:.80}.\n"
            "Write it as {'inputs': 512, 'targets': 128}."
        )
    return chosen
