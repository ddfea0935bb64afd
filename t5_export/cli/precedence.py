"""Lets a later choice win over an earlier one, also where gin would take them for different things."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from t5_export import exporters
from t5_export.models import decoding
from t5_export.sources.formats.gin_syntax import Binding


def combine(layers: Sequence[Sequence[Binding]], flags: Sequence[Binding]) -> list[Binding]:
    """A layer is one --gin_file or --gin_param, with t5's names already put in ours."""
    kept: list[Binding] = []
    for layer in (*layers, flags):
        # Within one layer, a contradiction is a mistake, and is left to be reported.
        overruled = decoding.overruled(_decoding(kept), _decoding(layer))
        kept = [x for x in kept if x.configurable != "Decoding" or x.argument not in overruled]
        kept += [Binding("", "Decoding", name, x) for name, x in overruled.items()]
        for binding in layer:
            kept = [standing for earlier in kept for standing in _what_stands(earlier, binding)] + [binding]
    # In gin, a scoped binding would beat a flag's unscoped one.
    flagged = {(binding.configurable, binding.argument) for binding in flags}
    return [b for b in kept if not (b.scope and (b.configurable, b.argument) in flagged)]


def _what_stands(earlier: Binding, later: Binding) -> list[Binding]:
    """Some choices have two spellings, such as export.quantize and OnnxExporter.quantize."""
    if later.name == earlier.name:
        return []
    if earlier.configurable != "export":
        return [earlier]
    if later.name == "export.exporter" and earlier.argument in ("target", "engine"):
        return []
    if later.configurable in exporters.REGISTRY and later.argument == earlier.argument:
        # The later one speaks for one exporter, so the earlier still holds for the others.
        return [
            dataclasses.replace(earlier, selector=name)
            for name, kind in exporters.REGISTRY.items()
            if not issubclass(kind, exporters.REGISTRY[later.configurable])
            and earlier.argument in {field.name for field in dataclasses.fields(kind)}
        ]
    return [earlier]


def _decoding(bindings: Sequence[Binding]) -> dict[str, Any]:
    return {x.argument: x.value for x in bindings if x.configurable == "Decoding" and x.value is not None}
