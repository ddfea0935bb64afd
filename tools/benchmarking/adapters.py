"""Exports with a hundred LoRAs, and with one merged. Each has rank 8 on `q` and `v`.

Their values are seeded and small, so that all write about as many tokens as the base does.
"""

import os
from collections.abc import Callable
from typing import Any

NAMES = tuple(f"a{number}" for number in range(100))
MERGED, APART = "onnx-int8-merged", "onnx-int8-adapters"
_FOLDER = "adapters"


def prepare(export: Callable[..., None], model: str, directory: str, is_merged: bool) -> None:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q", "v"])
    network = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(model), settings)
    places = {name: os.path.join(directory, _FOLDER, name) for name in NAMES[: 1 if is_merged else None]}
    for place in places.values():
        for weight in (weight for name, weight in network.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.002)
        network.save_pretrained(place, save_embedding_layers=False)
    how: dict[str, Any] = {"weights": places[NAMES[0]]} if is_merged else {"adapters": places}
    export(model, directory, target="onnx", quantize="int8", **how)


def targets(results: dict[str, dict[str, Any]], directory: str) -> list[str]:
    """The ratios that a run has the figures for. `directory` is that of the export with adapters."""
    found = {label: column for label, column in results.items() if {MERGED, APART} <= column.keys()}
    lines = []
    if start := found.get("start"):
        places = (os.path.join(directory, _FOLDER, name, "adapter_model.safetensors") for name in NAMES)
        together = start[MERGED]["resident_bytes"] + sum(map(os.path.getsize, places))
        share = start[APART]["resident_bytes"] / together
        lines.append(
            f"{len(NAMES)} adapters: {share:.2f} of the base's memory and the adapters' files together"
        )
    for label, meaning in (("short", "one caller with an adapter"), ("load", "16 clients on 16 adapters")):
        if column := found.get(label):
            merged, apart = (column[name]["tokens"] / column[name]["median"] for name in (MERGED, APART))
            lines.append(f"{meaning}: {apart / merged:.0%} of the merged export's tokens a second")
    return lines
