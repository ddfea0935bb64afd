"""Loads a source with transformers, torch and PEFT, as its user would. Only its paths are taken from us.

Versions 4 and 5 read some of the same files differently. Whichever is installed is then made to behave as the
one that saved them, going by the files alone and never by what the reader made of them.
"""

import glob
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import safetensors.torch
import torch
import transformers

from t5_export.models.base import Source
from t5_export.verification.oracles import transformers_conversion

LOCAL = {"local_files_only": True, "trust_remote_code": False}
IS_VERSION_5 = int(transformers.__version__.partition(".")[0]) >= 5
_T5_TYPES = {"t5": "T5", "mt5": "MT5", "umt5": "UMT5", "longt5": "LongT5"}
_LANDMARKS = (
    "encoder.block.0.layer.1.DenseReluDense.wo.weight",
    "model.encoder.text_model.norm.weight",
    "model.encoder.norm.weight",
    "model.encoder.layers.0.self_attn.q_proj.weight",
)
_HEADS = ("lm_head.weight", "lm_head.out_proj.weight")
_TABLES = (*_HEADS, "shared.weight", "embed_tokens.weight")
_TIED, _SCALED = "tie_word_embeddings", "scale_decoder_outputs"
_OLD_FLAG = "force_bos_token_to_be_generated"
_GENERATION_CONFIG = "generation_config.json"


def read_json(directory: str, name: str) -> dict[str, Any]:
    if not os.path.exists(path := os.path.join(directory, name)):
        return {}
    with open(path, encoding="utf-8-sig") as text:
        return json.load(text)


def saved_by_version_5(directory: str) -> bool:
    return _release(read_json(directory, "config.json").get("transformers_version")) >= (5,)


def load(source: Source, has_decoder: bool, ignored: Collection[str]) -> Any:
    """The network in float32. Raises anything where transformers cannot load it."""
    weights = source.weights or source.directory
    is_adapted = os.path.exists(os.path.join(weights, "adapter_config.json"))
    saved = read_json(source.directory, "config.json")
    if "model_type" in saved:
        config = transformers.AutoConfig.from_pretrained(source.directory, **LOCAL)
    else:  # The first T5s were loaded by their own class, and AutoConfig does not know them.
        config = transformers.T5Config(**saved)
    if not IS_VERSION_5:  # Saving leaves a null for each setting that it moves, on which 4.57 fails.
        usual = config._get_global_generation_defaults()
        config.update({key: usual[key] for key, value in saved.items() if value is None and key in usual})
    is_called_tied = saved.get(_TIED, config.model_type != "mt5") and _TIED not in ignored
    config.tie_word_embeddings = bool(is_called_tied) or (IS_VERSION_5 and config.model_type in _T5_TYPES)
    if config.model_type == "t5gemma":
        _as_saved_t5gemma(config, saved)
    base = source.directory if is_adapted else weights
    network, has_two_heads = _network(config, base, source.directory, has_decoder, bool(is_called_tied))
    if is_adapted:
        network = _adapted(network, weights)
    if has_decoder:
        _take_generation_config(network, source.directory)
        if weights != source.directory and os.path.isdir(weights):
            _take_generation_config_of_overlay(network, weights)
        if config.model_type in _T5_TYPES:
            is_from_5 = saved_by_version_5(source.directory)
            heeds_setting = is_from_5 or has_two_heads or not saved.get("transformers_version")
            is_scaled = saved.get(_SCALED, is_called_tied) if heeds_setting else is_called_tied
            _scale_logits(network, bool(is_scaled) and not (is_from_5 and config.model_type == "mt5"))
    if config.model_type == "t5gemma":
        # Without a cache, and only then, the decoder would not attend to a pad token that it has written.
        network.get_decoder().config.pad_token_id = -1
    return network.eval()


def _release(version: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(version or 4))[:2]))


def _as_saved_t5gemma(config: Any, saved: dict[str, Any]) -> None:
    """From 5.4, the encoder's window reaches one token farther. Each version has its own rotary keys."""
    saver = _release(saved.get("transformers_version"))
    if config.encoder.sliding_window:
        config.encoder.sliding_window += (saver >= (5, 4)) - (_release(transformers.__version__) >= (5, 4))
    for stack, own in ((config.encoder, saved["encoder"]), (config.decoder, saved["decoder"])):
        if saver >= (5,) and not IS_VERSION_5 and (rope := own.get("rope_parameters")):
            stack.rope_theta, stack.rope_scaling = rope.get("rope_theta", stack.rope_theta), rope
        elif saver < (5,) and IS_VERSION_5 and "rope_theta" in own:
            scaling = own.get("rope_scaling") or {}
            kind = scaling.get("type", "default")
            stack.rope_parameters = {"rope_type": kind, **scaling, "rope_theta": own["rope_theta"]}


def _network(
    config: Any, weights: str, home: str, has_decoder: bool, is_called_tied: bool
) -> tuple[Any, bool]:
    """The network, and whether its file holds a second head although the config calls it tied."""
    if has_decoder:
        network_class = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    else:
        network_class = getattr(transformers, f"{_T5_TYPES[config.model_type]}EncoderModel")
    state = _state_of_directory(weights) if os.path.isdir(weights) else {}
    if not (is_for_torch := bool(state)):
        state = transformers_conversion.state_of(weights, network_class, config) or _state_of_file(weights)
    ends = ("shared.weight", "decoder.embed_tokens.weight", "embed_tokens.weight", *_HEADS)
    table = next(value for end in ends for name, value in state.items() if name.endswith(end))
    if weights != home and getattr(config, "share_encoder_decoder_embeddings", True):
        config.vocab_size = len(table)
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True, "weights_only": True}
    if "gemma" in config.model_type:
        options["attn_implementation"] = "eager"  # The default leaves out the cap on attention's scores.
    if is_for_torch:
        loader = transformers.AutoModelForSeq2SeqLM if has_decoder else network_class
        network, loaded = loader.from_pretrained(weights, local_files_only=True, **options)
    else:
        network, loaded = network_class.from_pretrained(None, state_dict=dict(state), **options)
    excused = ("embed_tokens.weight", "shared.weight", *(_HEADS if is_called_tied else ()))
    if missing := [name for name in loaded["missing_keys"] if not name.endswith(excused)]:
        raise ValueError(f"it would leave {min(missing)} at random values")
    if config.model_type in _T5_TYPES and "shared.weight" not in state:
        # Version 4 leaves the table empty if the file has it under another of its names.
        network.set_input_embeddings(torch.nn.Embedding.from_pretrained(table.float()))
        if has_decoder and is_called_tied:
            network.lm_head.weight = network.get_input_embeddings().weight
    elif "model.shared.weight" in state and not is_called_tied:
        # The stacks share it even so. Version 4 saves it once, and loads a random table for each of them.
        for stack in ("encoder", "decoder"):
            if f"model.{stack}.embed_tokens.weight" not in state:
                getattr(network.model, stack).embed_tokens.weight = torch.nn.Parameter(table.float())
    head = next((state[name] for name in _HEADS if name in state), table)
    has_two_heads = has_decoder and is_called_tied and not torch.equal(head, table)
    if has_two_heads:
        # Version 4 then goes by the embedding, and version 5 by the head. A state_dict() used its head.
        beside = read_json(weights, "config.json")
        keeps_head = not beside or saved_by_version_5(weights) or _SCALED in beside
        if keeps_head != IS_VERSION_5:
            network.get_output_embeddings().weight = torch.nn.Parameter(
                (head if keeps_head else table).float()
            )
    return network, has_two_heads


def _scale_logits(network: Any, is_scaled: bool) -> None:
    """Version 4 goes by the first of these settings. Version 5 by the second, but never for an mT5."""
    config = network.config
    config.tie_word_embeddings = config.scale_decoder_outputs = is_scaled
    if is_scaled and config.model_type == "mt5" and IS_VERSION_5:
        network.decoder.final_layer_norm.weight.data *= config.d_model**-0.5


def _take_generation_config(network: Any, directory: str) -> None:
    """The model directory's, wherever the weights came from."""
    own, saved = read_json(directory, _GENERATION_CONFIG), read_json(directory, "config.json")
    if own:
        network.generation_config = transformers.GenerationConfig.from_pretrained(
            directory, local_files_only=True
        )
    if own and saved_by_version_5(directory):
        network.generation_config._from_model_config = False  # Version 5 never goes back to config.json.
    if own.get("_from_model_config") and saved.get(_OLD_FLAG) and saved.get("forced_bos_token_id") is None:
        # Saving moved this setting out. On loading, version 4 makes it anew from an old flag, takes that
        # for an edit, and drops every setting that the model was trained and saved with.
        if network.generation_config.forced_bos_token_id is None:
            network.generation_config.forced_bos_token_id = network.config.bos_token_id
        if not _is_edited(network, saved):
            network.generation_config._from_model_config = False
    is_stale = not own or (own.get("_from_model_config") and _is_edited(network, saved))
    if IS_VERSION_5 and not saved_by_version_5(directory) and is_stale:
        _go_by_config_json(network, saved)


def _settings_in(saved: dict[str, Any]) -> dict[str, Any]:
    known = transformers.GenerationConfig().to_dict().keys() - {"use_cache", "transformers_version"}
    return {key: x for key, x in saved.items() if key in known and x is not None and "output_" not in key}


def _is_edited(network: Any, saved: dict[str, Any]) -> bool:
    """Whether config.json has a setting for generation that its class would not have by itself."""
    blank = transformers.GenerationConfig()
    usual = blank._get_default_generation_params() if IS_VERSION_5 else blank.to_dict()
    usual |= {"forced_eos_token_id": getattr(type(network.config)(), "forced_eos_token_id", None)}
    ids = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
    return any(usual.get(key) != x for key, x in _settings_in(saved).items() if key not in ids)


def _go_by_config_json(network: Any, saved: dict[str, Any]) -> None:
    """As version 4 does."""
    config = network.config
    ids = {key: getattr(config, key, None) for key in config.to_dict() if key.endswith("_token_id")}
    forced = {"forced_bos_token_id": config.bos_token_id} if saved.get(_OLD_FLAG) else {}
    network.generation_config = transformers.GenerationConfig()
    vars(network.generation_config).update(ids | forced | _settings_in(saved))


def _take_generation_config_of_overlay(network: Any, directory: str) -> None:
    if not (own := read_json(directory, _GENERATION_CONFIG)):
        return
    loaded = transformers.GenerationConfig.from_pretrained(directory, local_files_only=True)
    if loaded.decoder_start_token_id is None and loaded.bos_token_id is None:
        # It cannot run alone, so it was passed to generate(), over the settings that a first call settles.
        network.generate(torch.ones((1, 1), dtype=torch.long), max_new_tokens=1, use_cache=False)
        loaded = network.generation_config
        vars(loaded).update({key: value for key, value in own.items() if value is not None})
    loaded._from_model_config = False
    network.generation_config = loaded


def _state_of_directory(directory: str) -> dict[str, Any]:
    for pattern in ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"):
        if paths := glob.glob(os.path.join(glob.escape(directory), pattern)):
            return {name: value for path in paths for name, value in _tables_in(path).items()}
    return {}


def _tables_in(path: str) -> dict[str, Any]:
    if not path.endswith(".safetensors"):
        return {name: value for name, value in _unpickled(path).items() if name.endswith(_TABLES)}
    with safetensors.safe_open(path, "pt") as stored:
        return {name: stored.get_tensor(name) for name in stored.keys() if name.endswith(_TABLES)}  # noqa: SIM118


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
        for known in _LANDMARKS:
            for prefix in (name.removesuffix(known) for name in state if str(name).endswith(known)):
                return {name.removeprefix(prefix): value for name, value in state.items()}
    raise ValueError(f"{path} has no tensors by transformers' names")


def _adapted(network: Any, directory: str) -> Any:
    """The adapter stays unmerged, so that PEFT's own forward pass is what the export is held to."""
    import peft

    saved = peft.load_peft_weights(directory, device="cpu", local_files_only=True)
    rows = [len(value) for name, value in saved.items() if name.endswith(_TABLES)]
    if rows and rows[0] != len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(rows[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(network, directory, local_files_only=True).get_base_model()
