"""Writes a real Mesh-TF model directory: checkpoint, operative config and vocabulary.

    python tools/make_mesh_checkpoint.py --model_dir=google-t5/t5-small --output_dir=mesh-t5-small
    python tools/make_mesh_checkpoint.py --random=3B --output_dir=mesh-t5-3b

The first takes its weights from a Hugging Face model in safetensors form. The second has the shapes of
a published T5 and random bfloat16 weights, for measuring time and memory.
"""

import argparse
import glob
import json
import logging
import os
import re
import shutil
import sys

import numpy as np

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from tools import mesh_writer  # noqa: E402

SIZES = ("small", "base", "large", "3B")
_STANDARD_VOCABULARY = "google-t5/t5-small"
_LENGTHS = "utils.run.sequence_length = {'inputs': 512, 'targets': 128}"


def _download(name: str, *patterns: str) -> str:
    if os.path.isdir(name):
        return name
    import huggingface_hub

    return huggingface_hub.snapshot_download(name, allow_patterns=list(patterns))


def _hub_name(name: str) -> str:
    """Hugging Face's name for a Mesh-TF variable."""
    name = re.sub(r"block_(\d+)/layer_(\d+)", lambda m: f"block/{int(m[1])}/layer/{int(m[2])}", name)
    name = re.sub(r"^(encoder|decoder)/rms_norm", r"\1/final_layer_norm", name)
    name = name.replace("rms_norm", "layer_norm").replace("decoder/logits", "lm_head")
    return re.sub(r"/(scale|kernel|embedding)$", "", name).replace("/", ".") + ".weight"


def from_hub(model_dir: str, output_dir: str) -> None:
    import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
    import safetensors

    source = _download(model_dir, "config.json", "spiece.model", "model*.safetensors")
    with open(os.path.join(source, "config.json")) as stream:
        config = json.load(stream)
    shards = [safetensors.safe_open(path, "np") for path in glob.glob(f"{glob.escape(source)}/*.safetensors")]
    shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118  Not a dict.
    tied = config.get("tie_word_embeddings", True)
    activations = {"relu": "relu", "gated-gelu": ["gelu", "linear"]}
    mesh_writer.configure(
        ["models/t5.1.0.small.gin"],
        "\n".join(
            [
                *(f"{key} = {config[key]}" for key in ("d_model", "d_ff", "d_kv", "num_heads", "num_layers")),
                f"decoder/make_layer_stack.num_layers = {config.get('num_decoder_layers') or '%num_layers'}",
                f"DenseReluDense.activation = {activations[config.get('feed_forward_proj', 'relu')]!r}",
                f"Unitransformer.shared_embedding_and_softmax_weights = {tied}",
                "get_variable_dtype.master_dtype = 'float32'",
                _LENGTHS,
            ]
        ),
    )

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = shard_of[_hub_name(name)].get_tensor(_hub_name(name)).astype(np.float32)
        tensor = tensor if name == "shared/embedding" else tensor.T
        assert tensor.shape == shape, (name, tensor.shape, shape)
        return tensor

    mesh_writer.write_model_dir(output_dir, config["vocab_size"], values)
    shutil.copyfile(os.path.join(source, "spiece.model"), os.path.join(output_dir, "sentencepiece.model"))


def with_random_weights(size: str, output_dir: str) -> None:
    vocabulary = os.path.join(_download(_STANDARD_VOCABULARY, "spiece.model"), "spiece.model")
    mesh_writer.configure([f"models/t5.1.0.{size}.gin"], _LENGTHS)
    random = np.random.default_rng(0)

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        """As Mesh-TF initializes them, near enough, so that activations stay in range at any depth."""
        if name.endswith("/scale"):
            return np.ones(shape, np.float32)
        deviation = (
            1.0 if name == "shared/embedding" else shape[0] ** -0.5 / (8 if name.endswith("/q") else 1)
        )
        return random.standard_normal(shape, np.float32) * np.float32(deviation)

    mesh_writer.write_model_dir(output_dir, 32_100, values)
    shutil.copyfile(vocabulary, os.path.join(output_dir, "sentencepiece.model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    weights = parser.add_mutually_exclusive_group(required=True)
    weights.add_argument("--model_dir", help="a hub name or a Hugging Face directory")
    weights.add_argument("--random", choices=SIZES, help="the published T5 whose shapes to take")
    parser.add_argument("--output_dir", required=True)
    arguments = parser.parse_args()
    if os.path.isdir(arguments.output_dir) and os.listdir(arguments.output_dir):
        parser.error(f"{arguments.output_dir} is not empty")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.ERROR)  # gin logs an error for each place where it looks for a file in vain.
    if arguments.random:
        with_random_weights(arguments.random, arguments.output_dir)
    else:
        from_hub(arguments.model_dir, arguments.output_dir)
    print(arguments.output_dir)


if __name__ == "__main__":
    main()
