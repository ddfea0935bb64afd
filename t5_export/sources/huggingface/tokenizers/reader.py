"""Reads a checkpoint's tokenizer files, with the precedence that transformers' AutoTokenizer gives them."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from t5_export.errors import InputError
from t5_export.runtime.tokenizer import EOS_ID, FIRST_BYTE_ID, PAD_ID, UNK_ID, Vocabulary
from t5_export.sources.formats.folder import Folder, refuse_lfs_pointer
from t5_export.sources.huggingface.tokenizers import text_rules as hf_text_rules
from t5_export.sources.huggingface.tokenizers.text_rules import WORD_START, AddedToken, Unsupported
from t5_export.system import files

_CLASSES = ("T5Tokenizer", "MT5Tokenizer", "ByT5Tokenizer", "PreTrainedTokenizer", "TokenizersBackend")
_FLAGS = ("normalized", "lstrip", "rstrip", "single_word")
_STANDARD = {"pad_token": ("<pad>", PAD_ID), "eos_token": ("</s>", EOS_ID), "unk_token": ("<unk>", UNK_ID)}
_OTHER_SPECIAL = ("bos_token", "sep_token", "cls_token", "mask_token")

Json = dict[str, Any]


def has_tokenizer(folder: Folder, config: Mapping[str, Any]) -> bool:
    return bool(folder.find("tokenizer.json") or folder.find("spiece.model")) or (
        _class_name(folder.json("tokenizer_config.json"), config) == "ByT5Tokenizer"
    )


def read(folder: Folder, config: Mapping[str, Any], replacement: str | None = None) -> Vocabulary:
    """`replacement` is a file that takes the place of the folder's tokenizer.json and spiece.model."""
    where = replacement or folder.name
    try:
        return _read(folder, config, replacement)
    except Unsupported as error:
        raise InputError(
            f"the tokenizer of {where} cannot be exported: {error}.\n"
            "Only T5's SentencePiece unigram tokenizers and ByT5's bytes can."
        ) from error
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"the tokenizer files of {where} are damaged ({type(error).__name__}: {error}).\n"
            "Copy them again, or name a SentencePiece file with --vocabulary."
        ) from error


def _class_name(settings: Json, config: Mapping[str, Any]) -> str:
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or "T5Tokenizer"
    return str(name).removesuffix("Fast")


def _read(folder: Folder, config: Mapping[str, Any], replacement: str | None) -> Vocabulary:
    settings = folder.json("tokenizer_config.json")
    declared = {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings:
        settings = settings | folder.json("special_tokens_map.json")
        special = {_content(token) for token in _special_tokens(settings, 0)}
        for content, token_id in folder.json("added_tokens.json").items():
            declared[token_id] = {"content": content, "normalized": content not in special}
    name = _class_name(settings, config)
    if name not in _CLASSES:
        raise Unsupported(f"it is a {name}")
    for setting in ("split_special_tokens", "do_lower_case" if name == "ByT5Tokenizer" else ""):
        if settings.get(setting):
            raise Unsupported(f"it sets {setting}")
    if name == "ByT5Tokenizer" and not replacement:
        return _bytes(settings, declared)

    path = replacement or folder.find("tokenizer.json")
    if not replacement and (not path or settings.get("add_prefix_space") is not None):
        path = folder.find("spiece.model") or path
    assert path
    refuse_lfs_pointer(path)
    sentinels = settings.get("extra_ids", 100 if name.endswith("T5Tokenizer") else 0)
    description = files.read_json(path) if path.endswith(".json") else _describe(path, settings, sentinels)
    _check_model(description)
    listed = [*description.get("added_tokens", ())]
    if "added_tokens_decoder" in settings or not path.endswith(".json"):
        listed += [declared[key] for key in sorted(declared)]
    else:
        listed = [*listed, *(declared[key] for key in sorted(declared)), *listed]
    ids = {piece: index for index, (piece, _) in enumerate(description["model"]["vocab"])}
    tokens = _number(listed, _special_tokens(settings, sentinels), ids, len(description["model"]["vocab"]))
    _check_standard_ids(settings, tokens)
    return hf_text_rules.from_tokenizer_json(description, tokens)


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _special_tokens(settings: Json, sentinels: int) -> list[str | Json]:
    extra = list(settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or ())
    if not any("<extra_id_" in _content(token) for token in extra):
        extra += [f"<extra_id_{number}>" for number in range(min(sentinels, 2**16))]
    named = [settings.get(key) or default for key, (default, _) in _STANDARD.items()]
    return [*named, *(settings[key] for key in _OTHER_SPECIAL if settings.get(key)), *extra]


def _number(
    listed: list[Json], special: list[str | Json], ids: Mapping[str, int], next_id: int
) -> list[AddedToken]:
    """As in transformers, a token that is no piece takes the next free id, and its last listing counts."""
    entries = {entry["content"]: entry for entry in listed}
    for token in special:
        entries.setdefault(_content(token), {} if isinstance(token, str) else token)
    tokens = []
    for content, entry in entries.items():
        flags = {flag: bool(entry.get(flag)) for flag in _FLAGS}
        if content:
            tokens.append(AddedToken(content, ids.get(content, next_id), **flags))
            next_id += content not in ids
    return tokens


def _check_standard_ids(settings: Json, tokens: list[AddedToken]) -> None:
    ids = {token.content: token.id for token in tokens}
    content = _content(settings.get("eos_token") or "</s>")
    if ids[content] != EOS_ID:
        raise Unsupported(f"its end token {content} has the id {ids[content]}, and T5's has {EOS_ID}")


def _check_model(description: Json) -> None:
    model = description["model"]
    if model.get("type", "Unigram") != "Unigram" or not isinstance(model["vocab"], list):
        raise Unsupported(f"it is a {model.get('type', 'BPE or WordPiece')} model")
    if model.get("byte_fallback"):
        raise Unsupported("it falls back to bytes")
    if model["unk_id"] != UNK_ID:
        raise Unsupported(f"its unknown token has the id {model['unk_id']}, and T5's has {UNK_ID}")
    ending = description.get("post_processor") or {}
    parts = [part.get("SpecialToken") for part in ending.get("single", ())]
    if [part and ending["special_tokens"][part["id"]]["ids"] for part in parts] != [None, [EOS_ID]]:
        raise Unsupported("it does not end each text with the end token alone")


def _describe(path: str, settings: Json, sentinels: int) -> Json:
    """The tokenizer.json that transformers makes of a SentencePiece file."""
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(files.read_bytes(path))
    except DecodeError:
        model.Clear()
    if not model.pieces:
        raise InputError(f"{path} is not a SentencePiece model.\nCopy it again, or name another file.")
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise Unsupported(f"it is a {model.trainer_spec.ModelType.Name(model.trainer_spec.model_type)} model")
    vocab = [(piece.piece, piece.score) for piece in model.pieces]
    present = {piece for piece, _ in vocab}
    names = [f"<extra_id_{number}>" for number in reversed(range(min(sentinels, 2**16)))]
    scheme = "first" if settings.get("legacy") is False else "always"
    metaspace = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme}
    metaspace["add_prefix_space"] = settings.get("add_prefix_space") is not False  # type: ignore[assignment]
    normalizers = [
        {
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(model.normalizer_spec.precompiled_charsmap),
        },
        {"type": "Strip", "strip_left": False, "strip_right": True},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": WORD_START},
    ]
    return {
        "added_tokens": [{"content": p.piece} for p in model.pieces if p.type in (p.CONTROL, p.USER_DEFINED)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "post_processor": {
            "single": [{}, {"SpecialToken": {"id": "end"}}],
            "special_tokens": {"end": {"ids": [EOS_ID]}},
        },
        "model": {
            "unk_id": model.trainer_spec.unk_id,
            "vocab": vocab + [(name, 0.0) for name in names if name not in present],
        },
    }


def _bytes(settings: Json, declared: dict[int, Json]) -> Vocabulary:
    standard: list[Json] = [
        {"content": token, "lstrip": True, "rstrip": True} if isinstance(token, str) else token
        for token in (settings.get(key) or default for key, (default, _) in _STANDARD.items())
    ]
    ids = {token["content"]: token_id for token_id, token in [*enumerate(standard), *declared.items()]}
    listed = [*standard, *(declared[key] for key in sorted(declared))]
    next_id = max(FIRST_BYTE_ID + 256, *(token_id + 1 for token_id in ids.values()))
    tokens = _number(listed, _special_tokens(settings, settings.get("extra_ids", 125)), ids, next_id)
    _check_standard_ids(settings, tokens)
    return hf_text_rules.from_bytes([dataclasses.replace(token, normalized=False) for token in tokens])
