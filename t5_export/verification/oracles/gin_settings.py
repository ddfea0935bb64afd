"""A second reading of what a Mesh-TF or T5X run's gin says of decoding.

Mesh-TF decodes with whatever it is told and T5X is never run, so neither can show a setting that the
reader got wrong. This shares only gin's parser and the expansion of macros with the readers.
"""

from collections.abc import Sequence
from typing import Any

from t5_export.models import decoding
from t5_export.models.text import TextModel
from t5_export.runtime.api.options import CUTS
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding

_SEARCH = {"beam_size", "temperature", *CUTS}
# What gives way to a user's choice of each of these.
_OVERRULED = {"decode_length_limit": {"max_decode_length"}, "beam_scoring": {"length_penalty"}}
_OVERRULED |= dict.fromkeys(_SEARCH, _SEARCH)


def expected(model: TextModel) -> dict[str, float]:
    """By `Decoding`'s names, less what the user chose in those words."""
    saved, given = model.source.saved_gin, model.source.given_gin
    if model.mesh:
        settings = _of_mesh(model, saved, given)
    else:
        settings = _of_t5x([*saved, *given]) if model.source.t5x else {}
    chosen = decoding.given(model.chosen)
    skipped = set(chosen).union(*(_OVERRULED.get(name, ()) for name in chosen))
    return {name: value for name, value in _numbers(settings).items() if name not in skipped}


def _of_mesh(model: TextModel, saved: Sequence[Binding], given: Sequence[Binding]) -> dict[str, Any]:
    macros = [binding for binding in (*saved, *given) if not binding.argument]
    inherited, chosen = (_mesh_layer(gin_syntax.expand_macros([*own, *macros])) for own in (saved, given))
    # t5 binds its own temperature on every call, so a recorded one decides nothing.
    inherited = {"beam_size": 1} | inherited | {"temperature": 0, "top_k": None}
    if chosen.keys() & _SEARCH:
        inherited = {name: value for name, value in inherited.items() if name not in _SEARCH}
    settings = inherited | chosen
    assert model.mesh
    if any(name.endswith("/positional_embedding") for name in model.mesh.variables):
        settings |= {"max_input_length": None, "max_decode_length": None}  # The table may end sooner.
    return settings


def _mesh_layer(bindings: Sequence[Binding]) -> dict[str, Any]:
    lengths = (_bound(bindings, "run", "MtfModel")).get("sequence_length")
    inputs, targets = (
        lengths.get(x) if isinstance(lengths, dict) else lengths for x in ("inputs", "targets")
    )
    decode = {name: x for name, x in _bound(bindings, "decode").items() if x is not None}
    own = _bound(bindings, "sample_autoregressive") | decode
    top_k = own.get("sampling_keep_top_k")
    return _numbers(
        {
            "max_input_length": inputs or None,
            "max_decode_length": own.get("max_decode_length") or own.get("max_steps") or targets or None,
            "length_penalty": own.get("alpha"),
            "top_k": 0 if top_k == -1 else top_k,
        }
        | {x: own.get(x) for x in ("beam_size", "temperature")}
        | {x: own.get(x) for x in ("decode_length_multiplier", "decode_length_constant")}
    )


def _of_t5x(written: Sequence[Binding]) -> dict[str, Any]:
    bindings = gin_syntax.expand_macros(list(written))
    lengths = [x.value for x in bindings if x.argument == "task_feature_lengths"]
    lengths += [x.value for x in written if x.name == "TASK_FEATURE_LENGTHS"][-1:]
    sides = [{}, *(x for x in lengths if isinstance(x, dict))][-1]
    decoder = str(_bound(bindings, "EncoderDecoderModel").get("decode_fn") or "beam_search")
    name = decoder.strip("@()").rpartition(".")[2]
    own = {key: x for key, x in _bound(bindings, name).items() if x is not None}
    settings = {
        "max_input_length": sides.get("inputs"),
        "max_decode_length": own.get("max_decode_len") or own.get("max_decode_steps") or sides.get("targets"),
        "length_penalty": own.get("alpha"),
        "beam_size": 1,
        "temperature": 0,
    }
    # T5X's defaults, with which its sampler is greedy.
    temperature, top_k, top_p = own.get("temperature", 1), own.get("topk", 1), own.get("topp", 0)
    if name == "temperature_sample" and temperature and top_k != 1:
        settings |= {"temperature": temperature, "top_k": top_k, "top_p": top_p or 1}
    return settings


def _bound(bindings: Sequence[Binding], *configurables: str) -> dict[str, Any]:
    return {x.argument: x.value for x in bindings if x.configurable in configurables}


def _numbers(settings: dict[str, Any]) -> dict[str, float]:
    """A call into t5's code, or a macro that nothing defines, has stopped the export or been noted."""
    return {name: x for name, x in settings.items() if type(x) in (int, float) and x >= 0}
