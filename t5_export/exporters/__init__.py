"""Writers of artifacts. An exporter's module imports nothing heavy until its writer runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.exporters.base import Exporter
from t5_export.exporters.onnx.exporter import OnnxExporter
from t5_export.exporters.saved_model.elmo.exporter import ElmoExporter
from t5_export.exporters.saved_model.estimator import EstimatorExporter
from t5_export.exporters.saved_model.exporter import SavedModelExporter
from t5_export.exporters.triton.exporter import TritonExporter

# By class name. The first for a family and a target is that pair's default.
REGISTRY: dict[str, type[Exporter]] = {
    kind.__name__: kind
    for kind in (SavedModelExporter, OnnxExporter, TritonExporter, EstimatorExporter, ElmoExporter)
}


def choose(
    family: str, configured: Sequence[Exporter], target: str | None, engine: str | None, **overrides: Any
) -> Exporter:
    """The first of `configured`, or else of the registered defaults, that suits; None overrides nothing."""
    everyone = [*configured, *(kind() for kind in REGISTRY.values())]
    target = target or everyone[0].target
    of_family = [exporter for exporter in everyone if exporter.family == family]
    of_target = [exporter for exporter in of_family if exporter.target == target]
    if not of_target:
        targets = " or ".join(dict.fromkeys(exporter.target for exporter in of_family))
        raise InputError(f"there is no target {target!r} for {family} models.\nUse --target={targets}.")
    suited = [exporter for exporter in of_target if engine is None or engine in exporter.engines]
    if not suited:
        raise InputError(
            f"the target {target} has no engine {engine!r} for {family} models.\nLeave --engine out."
        )
    exporter = suited[0]
    fields = {field.name for field in dataclasses.fields(exporter)}
    for name, value in overrides.items():
        if name not in fields and value not in (None, False, "none"):
            raise InputError(
                f"{type(exporter).__name__} does not take {name}={value!r}.\nLeave --{name} out."
            )
    changes = {name: value for name, value in {**overrides, "engine": engine}.items() if name in fields}
    return dataclasses.replace(
        exporter, **{name: value for name, value in changes.items() if value is not None}
    )
