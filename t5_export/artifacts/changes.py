"""What a version does differently from the one before it, as their manifests tell."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from t5_export.artifacts import manifest, publishing
from t5_export.errors import InputError
from t5_export.runtime import versions
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.typed_json import from_json
from t5_export.runtime.description import migration
from t5_export.runtime.description.architecture import Architecture

_LONGEST_SHOWN = 60


def since_previous(version: str) -> tuple[str, ...]:
    """Lines for the user, or none where no earlier export lies beside this one."""
    record, number = manifest.read(version), versions.number_of(version) or 0
    for other in reversed(publishing.versions(os.path.dirname(version))):
        try:
            earlier = manifest.read(other) if (versions.number_of(other) or 0) < number else None
            if record and earlier:
                return _described(earlier, record, f"version {os.path.basename(other)}")
        except (InputError, LookupError, TypeError, ValueError):
            continue  # A damaged neighbour is no fault of this export.
    return ()


def _described(before: Mapping[str, Any], now: Mapping[str, Any], name: str) -> tuple[str, ...]:
    losses = list(_losses(before["signatures"], now["signatures"]))
    lines = [*losses, *_gains(before["signatures"], now["signatures"])]
    old, new = _settings(before), _settings(now)
    for setting in (setting for setting in new if setting in old and old[setting] != new[setting]):
        lines.append(f"{setting}: {_shown(old[setting])} -> {_shown(new[setting])}")
    if not lines:
        return (f"Its signatures and settings are those of {name}.",)
    if losses:
        lines.append(f"Clients of {name} may break, so a running `serve --reload` will not switch to this.")
    return (f"Changed since {name}:", *(f"  {line}" for line in lines))


def _losses(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in before:
        if name not in now:
            yield f"lost the signature {name}"
            continue
        (old_inputs, old_outputs), (inputs, outputs) = _tensors(before[name]), _tensors(now[name])
        if inputs != old_inputs:
            yield f"{name} takes {_listed(inputs)}, and no longer {_listed(old_inputs)}"
        if old_outputs - outputs:
            yield f"{name} lost the outputs {_listed(old_outputs - outputs)}"


def _gains(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in now:
        if name not in before:
            yield f"gained the signature {name}"
        elif added := _tensors(now[name])[1] - _tensors(before[name])[1]:
            yield f"{name} gained the outputs {_listed(added)}"


def _tensors(signature: str) -> tuple[set[str], set[str]]:
    inputs, _, outputs = signature.partition(" -> ")
    return set(inputs.split(", ")), set(outputs.split(", "))


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    decoding = record.get("decoding") or {}
    if "defaults" in decoding:  # Which fills in the settings that an older export does not name.
        decoding = dataclasses.asdict(Policy.from_json(decoding))
        decoding = decoding.pop("defaults") | decoding
        decoding["adapters"] = [defaults["adapter"] for defaults in decoding["adapters"]]
    return {
        "checkpoint": record["source"]["location"],
        "step": record["source"]["step"],
        "weights": record["source"].get("weights"),
        "target": record["target"],
        "engine": record["engine"],
        **{name: value for name, value in record["exporter"].items() if name not in ("name", "engine")},
        **_architecture(record),
        "vocabulary": (record.get("vocabulary") or {}).get("sha256"),
        **decoding,
    }


def _architecture(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = record.get("architecture") or {}
    if "vocab_size" not in fields:  # ELMo's, or none.
        return fields
    fields = dataclasses.asdict(from_json(Architecture, migration.architecture_of(fields)))
    for stack in ("encoder", "decoder"):
        own = folded(fields.pop(stack))
        fields |= {f"{stack}.{name}": value for name, value in own.items()}
    return fields


def folded(stack: Mapping[str, Any]) -> dict[str, Any]:
    """A stack's fields for a reader: its depth, and each setting of its layers once if they all agree."""
    layers, found = stack["layers"], dict(stack, layers=len(stack["layers"]))
    for name in layers[0] if layers else ():
        values = [layer.get(name) for layer in layers]
        found[name] = values[0] if values == values[:1] * len(values) else values
    return found


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names))


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]}...{text[-half:]}"
