"""Loads a source with transformers, torch and PEFT, as its user would. Only its paths are taken from us.

Versions 4 and 5 read some of the same files differently. Whichever is installed is then made to behave as the
one that saved them.
"""

import glob
import json
import os
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
import transformers

from t5_export.models.base import Source

LOCAL = {"local_files_only": True, "trust_remote_code": False}
IS_VERSION_5 = int(transformers.__version__.partition(".")[0]) >= 5
_T5_TYPES = ("t5", "mt5", "umt5")
_FIRST_QUERIES = (
    "encoder.block.0.layer.0.SelfAttention.q.weight",
    "model.encoder.layers.0.self_attn.q_proj.weight",
)
_HEAD = "lm_head.weight"


def read_json(directory: str, name: str) -> dict[str, Any]:
    if not os.path.exists(path := os.path.join(directory, name)):
        return {}
    with open(path, encoding="utf-8-sig") as text:
        return json.load(text)


def saved_by_version_5(directory: str) -> bool:
    return (
        int(str(read_json(directory, "config.json").get("transformers_version") or 4).partition(".")[0]) >= 5
    )


def load(source: Source, has_decoder: bool) -> Any:
    """The network in float32. Raises anything where transformers cannot load it."""
    weights = source.weights or source.directory
    is_adapted = os.path.exists(os.path.join(weights, "adapter_config.json"))
    network, is_tied = _network(source.directory, source.directory if is_adapted else weights, has_decoder)
    if is_adapted:
        network = _adapted(network, weights)
    if has_decoder:
        _take_generation_config(network, source.directory)
        if network.config.model_type in _T5_TYPES:
            _scale_logits_as_saved(network, source.directory, is_tied)
    return network.eval()


def _network(directory: str, weights: str, has_decoder: bool) -> tuple[Any, bool]:
    """The network, and whether its head is its embedding."""
    config = transformers.AutoConfig.from_pretrained(directory, **LOCAL)
    state = _state_of_directory(weights) if os.path.isdir(weights) else _state_of_file(weights)
    tables = (
        value for name, value in state.items() if name.endswith(("shared.weight", "embed_tokens.weight"))
    )
    table: Any = next(tables, state.get(_HEAD))
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True, "weights_only": True}
    if weights != directory:
        config.vocab_size = len(table)
    if not has_decoder:
        network_class = getattr(transformers, f"{config.model_type.upper()}EncoderModel")
    else:
        network_class = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    if not os.path.isdir(weights):
        network, loaded = network_class.from_pretrained(None, state_dict=state, **options)
    else:
        loader = transformers.AutoModelForSeq2SeqLM if has_decoder else network_class
        network, loaded = loader.from_pretrained(weights, local_files_only=True, **options)
    is_tied = _HEAD not in state or torch.equal(state[_HEAD], table)
    excused = ("embed_tokens.weight", "shared.weight", *([_HEAD] if config.tie_word_embeddings else []))
    if missing := [name for name in loaded["missing_keys"] if not name.endswith(excused)]:
        raise ValueError(f"it would leave {min(missing)} at random values")
    # Version 4 overwrites a head of its own if the config says tied, as version 5 makes every T5's say. It
    # also leaves a T5's table empty if the file has it under another of its names.
    if (has_decoder and not is_tied and config.tie_word_embeddings) or (
        config.model_type in _T5_TYPES and "shared.weight" not in state
    ):
        embedding = network.get_input_embeddings()
        embedding.weight = torch.nn.Parameter(table.float())
        network.set_input_embeddings(embedding)
        if has_decoder:
            network.lm_head.weight = embedding.weight if is_tied else torch.nn.Parameter(state[_HEAD].float())
            network.config.tie_word_embeddings = is_tied
    return network, is_tied


def _scale_logits_as_saved(network: Any, directory: str, is_tied: bool) -> None:
    """Version 4 scales a tied T5's logits. Version 5 has a setting for it, but never scales an mT5's."""
    saved, config = read_json(directory, "config.json"), network.config
    is_mt5 = config.model_type == "mt5"
    if is_mt5 and saved_by_version_5(directory):
        wanted = False
    else:
        wanted = saved.get("scale_decoder_outputs", is_tied and saved.get("tie_word_embeddings", not is_mt5))
    config.tie_word_embeddings = config.scale_decoder_outputs = wanted
    if wanted and is_mt5 and IS_VERSION_5:
        network.decoder.final_layer_norm.weight.data *= config.d_model**-0.5


def _take_generation_config(network: Any, directory: str) -> None:
    """The model directory's, wherever the weights came from."""
    own = read_json(directory, "generation_config.json")
    if own:
        network.generation_config = transformers.GenerationConfig.from_pretrained(
            directory, local_files_only=True
        )
    if IS_VERSION_5 and not saved_by_version_5(directory) and own.get("_from_model_config", not own):
        # Version 4 goes by config.json then, if that has any settings for generation. Version 5 does not.
        saved = read_json(directory, "config.json")
        ids = {
            key: getattr(network.config, key, None)
            for key in network.config.to_dict()
            if key.endswith("_token_id")
        }
        known = transformers.GenerationConfig().to_dict().keys() - {"use_cache", "transformers_version"}
        found = {
            key: x
            for key, x in saved.items()
            if key in known and x is not None and not key.startswith("output_")
        }
        if saved.get("force_bos_token_to_be_generated"):
            found.setdefault("forced_bos_token_id", network.config.bos_token_id)
        if not own or any(ids.get(key) != value for key, value in found.items()):
            network.generation_config = transformers.GenerationConfig()
            vars(network.generation_config).update(ids | found)


def _state_of_directory(directory: str) -> dict[str, Any]:
    for pattern in ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"):
        if paths := glob.glob(os.path.join(glob.escape(directory), pattern)):
            return {name: value for path in paths for name, value in _tables_in(path).items()}
    raise ValueError(f"{directory} has no weights")


def _tables_in(path: str) -> dict[str, Any]:
    ends = (_HEAD, "shared.weight", "embed_tokens.weight")
    if not path.endswith(".safetensors"):
        return {name: value for name, value in _unpickled(path).items() if name.endswith(ends)}
    with safetensors.safe_open(path, "pt") as stored:
        return {name: stored.get_tensor(name) for name in stored.keys() if name.endswith(ends)}  # noqa: SIM118


class _StandIn:
    def __new__(cls, *arguments: Any) -> "_StandIn":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def _unpickled(path: str) -> Any:
    """In weights-only mode, with a stand-in for each object that it does not know."""
    with open(path, "rb") as stream:
        is_archive = stream.read(2) == b"PK"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    with torch.serialization.safe_globals([(_StandIn, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _state_of_file(path: str) -> dict[str, Any]:
    content = safetensors.torch.load_file(path) if path.endswith(".safetensors") else _unpickled(path)
    candidates = [content.get("state_dict"), content.get("model_state_dict"), content, *content.values()]
    for state in (candidate for candidate in candidates if isinstance(candidate, Mapping)):
        for query in _FIRST_QUERIES:
            for prefix in (name.removesuffix(query) for name in state if str(name).endswith(query)):
                return {name.removeprefix(prefix): value for name, value in state.items()}
    raise ValueError(f"{path} has no tensors by transformers' names")


def _adapted(network: Any, directory: str) -> Any:
    """The adapter stays unmerged, so that PEFT's own forward pass is what the export is held to."""
    import peft

    saved = peft.load_peft_weights(directory, device="cpu", local_files_only=True)
    rows = [len(value) for name, value in saved.items() if name.endswith(("shared.weight", _HEAD))]
    if rows and rows[0] != len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(rows[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(network, directory, local_files_only=True).get_base_model()
