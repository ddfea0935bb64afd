"""Times a full-size ELMo export, with random weights, against the same arithmetic in plain PyTorch.

python -m tools.benchmark_elmo --sentences=FILE [--work_dir=DIR] [--json]
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import t5_export
from tools import random_elmo

# A batch size, and how many sentences each round sends at that size.
_WORKLOADS = ((1, 8), (32, 64))


class TorchElmo:
    """As one would write it: sentences sorted and packed, and each LSTM's input product taken at once."""

    def __init__(self, options: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self._words, self._lstm = options["char_cnn"], options["lstm"]
        self._weights = {name: torch.from_numpy(values) for name, values in weights.items()}
        self._kernels = [
            self._weights[f"CNN/W_cnn_{index}"][0].permute(2, 1, 0).contiguous()
            for index in range(len(self._words["filters"]))
        ]

    @torch.inference_mode()
    def __call__(self, sentences: Sequence[str]) -> np.ndarray:
        most = self._words["max_characters_per_token"] - 2
        rows = [[[256], *(word.encode()[:most] for word in text.split()), [257]] for text in sentences]
        ids = [[258, *word, 259] + [260] * (most - len(word)) for row in rows for word in row]
        vectors = self._embed(torch.tensor(ids)).split([len(row) for row in rows])
        forward = self._stack(0, vectors)
        backward = self._stack(1, [row.flip(0) for row in vectors])
        mixed = [
            (torch.cat([row, row], 1) + torch.cat([f, b.flip(0)], 1))[1:-1] / (self._lstm["n_layers"] + 1)
            for row, f, b in zip(vectors, forward, backward, strict=True)
        ]
        return torch.nn.utils.rnn.pad_sequence(mixed, batch_first=True).numpy()

    def _dense(self, x: torch.Tensor, scope: str, name: str) -> torch.Tensor:
        return torch.addmm(self._weights[f"{scope}/b_{name}"], x, self._weights[f"{scope}/W_{name}"])

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        characters = self._weights["char_embed"][ids].transpose(1, 2)
        found = [
            functional.conv1d(characters, kernel, self._weights[f"CNN/b_cnn_{index}"]).amax(2)
            for index, kernel in enumerate(self._kernels)
        ]
        x = torch.cat(found, 1).relu()
        for scope in (f"CNN_high_{index}" for index in range(self._words["n_highway"])):
            x = x.lerp(self._dense(x, scope, "transform").relu(), self._dense(x, scope, "carry").sigmoid())
        return self._dense(x, "CNN_proj", "proj")

    def _stack(self, direction: int, rows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The sum of the layers' outputs, for each sentence."""
        packed = torch.nn.utils.rnn.pack_sequence(list(rows), enforce_sorted=False)
        inputs, total, counts = packed.data, 0, packed.batch_sizes.tolist()
        cell_clip, clip = self._lstm["cell_clip"], self._lstm["proj_clip"]
        for layer in range(self._lstm["n_layers"]):
            cell = f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            from_input, from_state = self._weights[f"{cell}/W_0"].chunk(2)
            cells, output = torch.zeros(len(rows), self._lstm["dim"]), torch.zeros(len(rows), inputs.shape[1])
            outputs = []
            for gates in torch.addmm(self._weights[f"{cell}/B"], inputs, from_input).split(counts):
                admit, new, keep, emit = torch.addmm(gates, output[: len(gates)], from_state).chunk(4, 1)
                cells = (keep + 1).sigmoid() * cells[: len(gates)] + admit.sigmoid() * new.tanh()
                cells = cells.clamp(-cell_clip, cell_clip)
                output = ((emit.sigmoid() * cells.tanh()) @ self._weights[f"{cell}/W_P_0"]).clamp(-clip, clip)
                outputs.append(output)
            inputs = torch.cat(outputs) + inputs if layer else torch.cat(outputs)
            total = total + inputs
        return torch.nn.utils.rnn.unpack_sequence(packed._replace(data=total))


def _rate(run: Callable[[Sequence[str]], Any], sentences: Sequence[str], batch: int) -> float:
    start = time.perf_counter()
    for first in range(0, len(sentences), batch):
        run(sentences[first : first + batch])
    return len(sentences) / (time.perf_counter() - start)


def measure(sentences: Sequence[str], work_dir: Path, rounds: int) -> list[dict[str, float]]:
    weights = random_elmo.random_weights(random_elmo.FULL_SIZE)
    if not (source := work_dir / "elmo").exists():
        random_elmo.write(source, random_elmo.FULL_SIZE, weights)
    export = t5_export.load(t5_export.export(source, work_dir / "export", reuse=True).path)
    runners: dict[str, Callable[[Sequence[str]], Any]] = {
        "export": lambda texts: export.run("serving_default", {"inputs": texts})["elmo"],
        "pytorch": TorchElmo(random_elmo.FULL_SIZE, weights),
    }
    ours, theirs = (run(sentences[:4]) for run in runners.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    results = []
    for batch, count in _WORKLOADS:
        # The two take turns, so that a busy spell of the machine slows both.
        rates = [[_rate(run, sentences[:count], batch) for run in runners.values()] for _ in range(rounds)]
        words = statistics.mean(len(text.split()) for text in sentences[:count])
        medians = dict(zip(runners, np.median(rates, axis=0).tolist(), strict=True))
        results.append({"batch": batch, "words": words, **medians})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=Path, required=True, help="A text file of at least 64 lines.")
    parser.add_argument("--work_dir", type=Path, help="Keeps the model and its export for the next run.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    lines = flags.sentences.read_text("utf-8-sig").splitlines()
    sentences = [" ".join(re.findall(r"\w+|\S", line)) for line in lines if line.strip()]
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(sentences, flags.work_dir or Path(scratch), flags.rounds)
    if flags.json:
        print(json.dumps(results))
        return
    print("| batch | words a sentence | export, sentences/s | PyTorch, sentences/s |\n|---|---|---|---|")
    for row in results:
        print(f"| {row['batch']} | {row['words']:.0f} | {row['export']:.2f} | {row['pytorch']:.2f} |")


if __name__ == "__main__":
    main()
