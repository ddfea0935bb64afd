"""Loads a source with transformers, torch and PEFT, as its user would. Only its paths are taken from us."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
import transformers

from t5_export.models.text import Seq2SeqModel

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_ANCHOR = "encoder.final_layer_norm.weight"


def load(model: Seq2SeqModel) -> tuple[Any, Any]:
    """The network in float32, and its tokenizer. Raises anything where transformers cannot load them."""
    source = model.source
    config = transformers.AutoConfig.from_pretrained(source.directory, **_LOCAL)
    weights = source.weights or source.directory
    is_adapted = os.path.exists(os.path.join(weights, "adapter_config.json"))
    has_decoder = model.architecture.decoder_layers > 0
    network = _network(config, source.directory if is_adapted else weights, has_decoder)
    if is_adapted:
        network = _adapted(network, weights)
    # Only the question's settings apply: the source's own were laid under the user's already.
    network.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=0,
        pad_token_id=0,
        eos_token_id=1,
        # 4.57 sizes the decoder's cache by the encoder's depth, and fails where that is too few.
        use_cache=config.num_decoder_layers <= config.num_layers,
    )
    return network.eval(), _tokenizer(source.vocabulary or source.directory, source.directory)


def _network(config: Any, weights: str, has_decoder: bool) -> Any:
    kind = "ForConditionalGeneration" if has_decoder else "EncoderModel"
    network_class = getattr(transformers, config.model_type.upper() + kind)
    # Loaded as tied, a head of its own would be overwritten without a word.
    says_tied, config.tie_word_embeddings = config.tie_word_embeddings, False
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True, "weights_only": True}
    if os.path.isdir(weights):
        network, loaded = network_class.from_pretrained(weights, local_files_only=True, **options)
    else:
        state = _state_dict(weights)
        config.vocab_size = len(state.get("shared.weight", ())) or config.vocab_size
        network, loaded = network_class.from_pretrained(None, state_dict=state, **options)
    missing = {name for name in loaded["missing_keys"] if "embed_tokens" not in name}
    is_tied = False
    if has_decoder and says_tied:
        is_tied = "lm_head.weight" in missing or torch.equal(network.lm_head.weight, network.shared.weight)
        missing.discard("lm_head.weight")
    if missing:
        raise ValueError(f"it would leave {min(missing)} at random values")
    network.set_input_embeddings(network.shared)
    if is_tied:
        network.lm_head.weight = network.shared.weight
    # In version 4 this setting is what scales the logits. Version 5 saves that choice under another name.
    network.config.tie_word_embeddings = getattr(config, "scale_decoder_outputs", is_tied)
    return network


def _state_dict(path: str) -> dict[str, Any]:
    if path.endswith(".safetensors"):
        content = safetensors.torch.load_file(path)
    else:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    candidates = [content.get("state_dict"), content.get("model_state_dict"), content, *content.values()]
    for state in (candidate for candidate in candidates if isinstance(candidate, Mapping)):
        for prefix in (name.removesuffix(_ANCHOR) for name in state if str(name).endswith(_ANCHOR)):
            return {name.removeprefix(prefix): value for name, value in state.items()}
    raise ValueError(f"{path} has no {_ANCHOR}")


def _adapted(network: Any, directory: str) -> Any:
    """The adapter stays unmerged, so that PEFT's own forward pass is what the export is held to."""
    import peft

    saved = peft.load_peft_weights(directory, device="cpu", local_files_only=True)
    rows = [len(value) for name, value in saved.items() if name.endswith("shared.weight")]
    if rows and rows[0] != len(network.shared.weight):
        network.resize_token_embeddings(rows[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(network, directory, local_files_only=True).get_base_model()


def _tokenizer(location: str, model_directory: str) -> Any:
    if os.path.isdir(location):
        has_settings = any(
            os.path.exists(os.path.join(location, name)) for name in ("config.json", "tokenizer_config.json")
        )
        loader = transformers.AutoTokenizer if has_settings else transformers.T5TokenizerFast
        return loader.from_pretrained(location, **_LOCAL)
    beside = os.path.dirname(location) or "."
    is_json = location.endswith(".json")
    if not is_json and not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        beside = model_directory
    named = {"tokenizer_file": location} if is_json else {"vocab_file": location, "from_slow": True}
    if not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        # Unlike from_pretrained(), the constructor puts no space before the first word unless it is told to.
        return transformers.T5TokenizerFast(**named, add_prefix_space=None if is_json else True)
    return transformers.T5TokenizerFast.from_pretrained(beside, **named, **_LOCAL)
