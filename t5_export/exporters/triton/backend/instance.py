"""One process of a model, as Triton has configured it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_runtime import machine
from t5_runtime.api.calls import Placement
from t5_runtime.model import OnnxT5


@dataclasses.dataclass(frozen=True)
class Instance:
    export: str
    output_types: Mapping[str, str]
    placement: Placement
    max_streams: int

    @classmethod
    def of(
        cls, export: str, config: Mapping[str, Any], settings: Mapping[str, str], args: Mapping[str, str]
    ) -> "Instance":
        # Instances that each took every core would only get in one another's way.
        count = sum(group["count"] for group in config["instance_group"])
        share = max(1, machine.usable_cores() // count) if count > 1 else None
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        return cls(
            export,
            output_types={output["name"]: output["data_type"] for output in config["output"]},
            placement=Placement(
                int(settings.get("threads", 0)) or share,
                device,
                settings.get("dtype", "auto"),
                cache_tokens=int(settings.get("cache_tokens", 0)) or None,
            ),
            max_streams=int(settings.get("max_streams", 1)),
        )

    def load(self) -> OnnxT5:
        model = OnnxT5(self.export, **vars(self.placement))
        model.warm_up()
        return model
