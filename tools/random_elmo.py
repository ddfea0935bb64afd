"""Writes an ELMo with seeded random weights, in the files that bilm-tf would."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

# The published original: 93.6 million weights.
FULL_SIZE: dict[str, Any] = {
    "char_cnn": {
        "activation": "relu",
        "embedding": {"dim": 16},
        "filters": [[1, 32], [2, 32], [3, 64], [4, 128], [5, 256], [6, 512], [7, 1024]],
        "max_characters_per_token": 50,
        "n_characters": 262,
        "n_highway": 2,
    },
    "lstm": {
        "cell_clip": 3,
        "dim": 4096,
        "n_layers": 2,
        "proj_clip": 3,
        "projection_dim": 512,
        "use_skip_connections": True,
    },
}


def random_weights(options: dict[str, Any], seed: int = 0) -> dict[str, np.ndarray]:
    words, lstm = options["char_cnn"], options["lstm"]
    size, cells, found = lstm["projection_dim"], lstm["dim"], sum(count for _, count in words["filters"])
    shapes: dict[str, tuple[int, ...]] = {}
    for index, (width, count) in enumerate(words["filters"]):
        shapes[f"CNN/W_cnn_{index}"] = (1, width, words["embedding"]["dim"], count)
        shapes[f"CNN/b_cnn_{index}"] = (count,)
    for index in range(words["n_highway"]):
        for part in ("carry", "transform"):
            shapes |= {f"CNN_high_{index}/W_{part}": (found, found), f"CNN_high_{index}/b_{part}": (found,)}
    if found != size:
        shapes |= {"CNN_proj/W_proj": (found, size), "CNN_proj/b_proj": (size,)}
    for direction in range(2):
        for layer in range(lstm["n_layers"]):
            cell = f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            shapes |= {f"{cell}/W_0": (2 * size, 4 * cells), f"{cell}/B": (4 * cells,)}
            if size < cells:
                shapes[f"{cell}/W_P_0"] = (cells, size)
    random = np.random.default_rng(seed)
    weights = {"char_embed": random.standard_normal((261, words["embedding"]["dim"]), np.float32)}
    for name, shape in shapes.items():
        spread = np.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.3
        weights[name] = random.standard_normal(shape, np.float32) * np.float32(spread)
    return weights


def write(directory: Path, options: dict[str, Any], weights: dict[str, np.ndarray]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "options.json").write_text(json.dumps(options))
    with h5py.File(directory / "weights.hdf5", "w") as content:
        content.update(weights)
    return directory
