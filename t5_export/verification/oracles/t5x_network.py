"""Puts a T5X checkpoint into transformers' T5, with none of this package's readers."""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tensorstore
import torch
import transformers
from flax import serialization, traverse_util

from t5_export.models.base import T5xRecipe
from t5_export.verification.oracles.numpy_oracle import Memory

# From T5X's names to transformers', applied in this order.
_RENAMING = (
    (r"token_embedder/embedding", "shared"),
    (r"decoder/logits_dense", "lm_head"),
    (r"(en|de)coder_norm", "final_layer_norm"),
    (r"coder/relpos_bias", "coder/layers_0/relpos_bias"),
    (r"relpos_bias/rel_embedding", "layer.0.SelfAttention.relative_attention_bias"),
    (r"pre_(self_)?attention_layer_norm", "layer.0.layer_norm"),
    (r"pre_cross_attention_layer_norm", "layer.1.layer_norm"),
    (r"encoder_decoder_attention/(.)\w+", r"layer.1.EncDecAttention.\1"),
    (r"/(self_)?attention/(.)\w+", r"/layer.0.SelfAttention.\2"),
    (r"pre_mlp_layer_norm", "layer.LAST.layer_norm"),
    (r"/mlp/", "/layer.LAST.DenseReluDense."),
    (r"^(encoder.*)LAST", r"\g<1>1"),
    (r"LAST", "2"),
    (r"layers_", "block."),
    (r"(/kernel|/scale)?$", ".weight"),
)


class T5xInTransformers:
    def __init__(self, recipe: T5xRecipe) -> None:
        jax.config.update("jax_platforms", "cpu")
        is_orbax = os.path.exists(os.path.join(recipe.checkpoint, "_METADATA"))
        self.restorer = "Orbax" if is_orbax else "Flax"
        target = _by_orbax(recipe.checkpoint) if is_orbax else _by_flax(recipe.checkpoint)
        state = _state_dict(target, recipe.network.get("param_scan_axis", 1))
        # What gin does not bind has T5Config's default. The tensors must fit that, or loading fails.
        self._is_scaled = recipe.network.get("logits_via_embedding", False)
        self._head = state["shared.weight"] if self._is_scaled else state.pop("lm_head.weight")
        self._model = _model(state, recipe.network.get("mlp_activations", ["relu"]))

    @torch.no_grad()
    def encode(self, inputs: list[list[int]]) -> list[np.ndarray]:
        return [self._model.encoder(input_ids=torch.tensor([ids]))[0][0].numpy() for ids in inputs]

    def pool(self, states: np.ndarray) -> np.ndarray:
        return states.mean(axis=0)

    def project_memory(self, encoded: list[np.ndarray]) -> Memory:
        return {"states": encoded}

    @torch.no_grad()
    def decode(self, fed: list[list[int]], memory: Memory) -> list[np.ndarray]:
        def run(ids: list[int], states: np.ndarray) -> np.ndarray:
            given = {
                "input_ids": torch.tensor([ids]),
                "encoder_hidden_states": torch.from_numpy(states)[None],
            }
            return self._model.decoder(**given, use_cache=False)[0][0].numpy()

        return list(map(run, fed, memory["states"]))

    def logits(self, states: np.ndarray) -> np.ndarray:
        logits = states @ self._head.numpy().T
        return logits / states.shape[-1] ** 0.5 if self._is_scaled else logits


def _target_of(tree: dict[str, Any]) -> dict[str, Any]:
    return tree.get("optimizer", tree.get("_optimizer", tree))["target"]


def _by_orbax(directory: str) -> dict[str, Any]:
    import orbax.checkpoint as orbax

    checkpointer, directory = orbax.PyTreeCheckpointer(), os.path.abspath(directory)
    described = checkpointer.metadata(directory)
    described = getattr(described, "item_metadata", described)  # Later releases wrap it, once or twice.
    as_numpy = jax.tree.map(lambda _: orbax.RestoreArgs(np.ndarray), getattr(described, "tree", described))
    return traverse_util.flatten_dict(
        _target_of(checkpointer.restore(directory, restore_args=as_numpy)), sep="/"
    )


def _by_flax(path: str) -> dict[str, Any]:
    index = os.path.join(path, "checkpoint") if os.path.isdir(path) else path
    with open(index, "rb") as stream:
        target = _target_of(serialization.msgpack_restore(stream.read()))

    def restored(leaf: Any) -> np.ndarray:
        if isinstance(leaf, np.ndarray):
            return leaf
        # Orbax leaves a name, and T5X a spec, of which only the name is trusted.
        name = (
            leaf.removeprefix("PLACEHOLDER://")
            if isinstance(leaf, str)
            else leaf.get("path") or leaf["kvstore"]["path"]
        )
        place = os.path.join(os.path.dirname(index), os.path.basename(name.rstrip("/")))
        values = tensorstore.open({"driver": "zarr", "kvstore": {"driver": "file", "path": place}}).result()
        values = values.read().result()
        return values.view(jax.numpy.bfloat16) if values.dtype == np.uint16 else values

    leaves = traverse_util.flatten_dict(target, is_leaf=lambda _, node: "kvstore" in node, sep="/")
    return {name: restored(leaf) for name, leaf in leaves.items()}


def _state_dict(target: dict[str, Any], scan_axis: int) -> dict[str, Any]:
    state = {}
    while target:
        name, values = target.popitem()
        if re.match(r"(\w+)/\1/", name):
            stack, _, rest = name.split("/", 2)
            target |= {
                f"{stack}/layers_{i}/{rest}": x for i, x in enumerate(np.moveaxis(values, scan_axis, 0))
            }
            continue
        if name.endswith(("kernel", "rel_embedding")):
            flat = (-1, values.shape[-1]) if name.endswith("out/kernel") else (len(values), -1)
            values = values.reshape(flat).T
        for pattern, replacement in _RENAMING:
            name = re.sub(pattern, replacement, name, count=1)
        state[name.replace("/", ".")] = torch.from_numpy(np.array(values, np.float32))
    return state


def _model(state: dict[str, Any], names: Sequence[str]) -> Any:
    first = "encoder.block.0.layer"
    buckets, heads = state[f"{first}.0.SelfAttention.relative_attention_bias.weight"].shape
    width, hidden = state[f"{first}.1.DenseReluDense.wo.weight"].shape
    is_gated = len(names) > 1
    if names[0] == "linear":
        state = {re.sub(r"wi_(\d)", lambda x: f"wi_{1 - int(x[1])}", name): x for name, x in state.items()}
    (activation,) = set(names) - {"linear"}
    depths = [
        sum(bool(re.match(rf"{stack}.*SelfAttention\.q", name)) for name in state) for stack in ("en", "de")
    ]
    is_per_layer = sum("relative_attention_bias" in name for name in state) > 2
    model_class = transformers.UMT5Model if is_per_layer else transformers.T5Model
    config = model_class.config_class(
        vocab_size=len(state["shared.weight"]),
        d_model=width,
        d_kv=len(state[f"{first}.0.SelfAttention.q.weight"]) // heads,
        d_ff=hidden,
        num_heads=heads,
        num_layers=depths[0],
        num_decoder_layers=depths[1],
        relative_attention_num_buckets=buckets,
    )
    config.is_gated_act, config.dense_act_fn = is_gated, "gelu_new" if activation == "gelu" else activation
    with torch.device("meta"):
        model = model_class(config)
    tables = {f"{stack}.embed_tokens.weight": state["shared.weight"] for stack in ("encoder", "decoder")}
    model.load_state_dict(state | tables, assign=True)
    return model.eval()
