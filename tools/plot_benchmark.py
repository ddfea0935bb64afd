"""Draws benchmark results as speed relative to CTranslate2's int8, each at its better thread count.

python tools/plot_benchmark.py docs/benchmark.png small.json base.json
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

_BASELINE = "ctranslate2-int8"
_WORKLOADS = ("short", "long", "batch", "beam", "file", "load")
_COLOURS = {
    "onnx-int8": "#08519c",
    "onnx-int4": "#4292c6",
    "onnx-float32": "#9ecae1",
    "saved-model": "#41ab5d",
    "ctranslate2-int8": "#e6550d",
    "ctranslate2-float32": "#fdae6b",
    "optimum": "#969696",
    "transformers": "#525252",
    "mtf-model-export": "#d9d9d9",
}


def _best_times(found: dict[str, dict[str, float]]) -> dict[str, float]:
    slowest_first = sorted(found, key=lambda name: -found[name]["median"])
    return {name.removesuffix("-1-thread"): found[name]["median"] for name in slowest_first}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("picture")
    parser.add_argument("results", nargs="+", help="the output of benchmark.py --json")
    given = parser.parse_args()
    figure, panels = plt.subplots(
        len(given.results), figsize=(9, 3 * len(given.results)), squeeze=False, layout="constrained"
    )
    bars = {}
    for (panel,), path in zip(panels, given.results, strict=True):
        run = json.loads(Path(path).read_text())
        workloads = {label: found for label, found in run["results"].items() if label in _WORKLOADS}
        for place, found in enumerate(workloads.values()):
            times = _best_times(found)
            names = [name for name in _COLOURS if name in times]
            for slot, name in enumerate(names):
                speed = times[_BASELINE] / times[name]
                bars[name] = panel.bar(
                    place + 0.1 * (slot - (len(names) - 1) / 2), speed, 0.1, color=_COLOURS[name]
                )
                panel.bar_label(bars[name], fmt="%.1f", fontsize=6)
        panel.set_xticks(range(len(workloads)), list(workloads))
        panel.set(title=run["model"], ylabel="times CTranslate2 int8's speed")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    figure.savefig(given.picture, dpi=110)


if __name__ == "__main__":
    main()
