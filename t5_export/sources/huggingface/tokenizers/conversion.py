"""The tokenizer.json that transformers makes of a slow tokenizer's files."""

import base64
from typing import Any

from t5_export.sources.huggingface.tokenizers import added_tokens
from t5_export.sources.huggingface.tokenizers.patterns import WORD_START, Json, Unsupported
from t5_export.sources.huggingface.tokenizers.settings import PEGASUS, TokenizerSettings

_PEGASUS_RESERVED_SCORE = -100.0


def of_sentencepiece(model: Any, settings: TokenizerSettings) -> Json:
    vocab = [(piece.piece, piece.score) for piece in model.pieces]
    unknown = next(index for index, piece in enumerate(model.pieces) if piece.type == piece.UNKNOWN)
    metaspace: Json = {"type": "Metaspace", "replacement": WORD_START}
    if settings.kind == PEGASUS:
        named = [(content, 0.0) for content in pegasus_first_tokens(settings)]
        vocab = [*named, *((content, _PEGASUS_RESERVED_SCORE) for content in settings.reserved), *vocab[2:]]
        unknown += settings.values["offset"]
        words, end = [{"type": "WhitespaceSplit"}, metaspace], settings.content("eos_token")
    else:
        present = {piece for piece, _ in vocab}
        vocab += [(name, 0.0) for name in reversed(settings.sentinels) if name not in present]
        metaspace["prepend_scheme"] = "first" if settings.values.get("legacy") is False else "always"
        metaspace["add_prefix_space"] = settings.values.get("add_prefix_space") is not False
        words, end = [metaspace], "</s>"  # Whatever eos_token says.
    ids = {piece: index for index, (piece, _) in enumerate(vocab)}
    description: Json = {"type": "Unigram", "unk_id": unknown, "vocab": vocab}
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
        description = {"type": "BPE", "vocab": ids, "scores": scores, "fuse_unk": True}
        description["unk_token"] = vocab[unknown][0]
    normalizers = [
        {
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(model.normalizer_spec.precompiled_charsmap),
        },
        {"type": "Strip", "strip_left": False, "strip_right": True},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": WORD_START},
    ]
    return {
        "added_tokens": [
            {"content": piece.piece, "special": piece.type == piece.CONTROL, "normalized": False}
            for piece in model.pieces
            if piece.type in (piece.CONTROL, piece.USER_DEFINED)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "model": description,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{}, {"SpecialToken": {"id": "end"}}],
            "special_tokens": {"end": {"ids": [_id_of(end, ids, settings)]}},
        },
        "decoder": metaspace,
    }


def pegasus_first_tokens(settings: TokenizerSettings) -> list[str]:
    masks = ("mask_token_sent", "mask_token") if settings.content("mask_token_sent") else ()
    return [str(settings.content(role)) for role in ("pad_token", "eos_token", *masks)]


def of_merges(ids: Json, merges: str, settings: TokenizerSettings) -> Json:
    """transformers takes the first line for the version and the last for empty, without looking."""
    lines = merges.replace("\r\n", "\n").split("\n")[1:-1]
    frame = {key: [None, _id_of(settings.content(f"{key}_token"), ids, settings)] for key in ("cls", "sep")}
    return {
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": ids, "merges": [line.split() for line in lines if line]},
        "post_processor": {"type": "RobertaProcessing", **frame},
        "decoder": {"type": "ByteLevel"},
    }


def _id_of(content: str | None, ids: Json, settings: TokenizerSettings) -> int:
    tokens = added_tokens.number(settings.declared.values(), settings.special_tokens(), ids, len(ids))
    known = ids | {token.content: token_id for token_id, token in tokens.items()}
    if content is None or content not in known:
        raise Unsupported(f"it frames each text with {content}, which it has no id for")
    return known[content]
