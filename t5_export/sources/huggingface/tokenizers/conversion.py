"""The tokenizer.json that transformers makes of a slow tokenizer's files."""

import base64
from collections.abc import Sequence
from typing import Any

from t5_export.sources.huggingface.tokenizers import added_tokens, classes
from t5_export.sources.huggingface.tokenizers.classes import BARTHEZ, FAIRSEQ, PEGASUS
from t5_export.sources.huggingface.tokenizers.patterns import WORD_START, Json, Unsupported
from t5_export.sources.huggingface.tokenizers.settings import TokenizerSettings

_PEGASUS_RESERVED_SCORE = -100.0
_FAIRSEQ_FIRST = ("<s>", "<pad>", "</s>", "<unk>")


def of_sentencepiece(model: Any, settings: TokenizerSettings) -> Json:
    vocab = [(piece.piece, piece.score) for piece in model.pieces]
    unknown = next(index for index, piece in enumerate(model.pieces) if piece.type == piece.UNKNOWN)
    metaspace: Json = {"type": "Metaspace", "replacement": WORD_START}
    words, before, end = [metaspace], [], "</s>"  # Whatever eos_token says.
    if settings.kind == PEGASUS:
        named = [(content, 0.0) for content in pegasus_first_tokens(settings)]
        vocab = [*named, *((content, _PEGASUS_RESERVED_SCORE) for content in settings.reserved), *vocab[2:]]
        unknown += settings.values["offset"]
        words, end = [{"type": "WhitespaceSplit"}, metaspace], str(settings.content("eos_token"))
    elif settings.kind in (*FAIRSEQ, BARTHEZ):
        vocab, unknown, before = fairseq_pieces(model, settings), _FAIRSEQ_FIRST.index("<unk>"), ["<s>"]
    else:
        present = {piece for piece, _ in vocab}
        vocab += [(name, 0.0) for name in reversed(settings.sentinels) if name not in present]
        metaspace["prepend_scheme"] = "first" if settings.values.get("legacy") is False else "always"
        metaspace["add_prefix_space"] = settings.values.get("add_prefix_space") is not False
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
    languages = settings.last_pieces[:-1] if settings.kind == classes.NLLB else ()
    return {
        "added_tokens": [{"content": code, "special": True} for code in languages]
        + [
            {"content": piece.piece, "special": piece.type == piece.CONTROL, "normalized": False}
            for piece in model.pieces
            if piece.type in (piece.CONTROL, piece.USER_DEFINED)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "model": description,
        "post_processor": _frame(before, [end], ids, settings),
        "decoder": metaspace,
    }


def of_gemma_pieces(model: Any, settings: TokenizerSettings) -> Json:
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise Unsupported("it is a GemmaTokenizer whose SentencePiece model is not a BPE")
    first = [(str(settings.content(role)), 0.0) for role in ("pad_token", "eos_token", "bos_token")]
    scores = dict([*first, *((piece.piece, piece.score) for piece in model.pieces[len(first) :])])
    if "\t" not in scores:
        scores = {"\t" if piece == "<0x09>" else piece: score for piece, score in scores.items()}
    ids: Json = {piece: index for index, piece in enumerate(scores)}
    halves = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    # The symbols that were given to the trainer, such as runs of spaces, all have one score.
    merges.sort(key=lambda pair: (scores["".join(pair)], *map(len, pair)), reverse=True)
    turns = ("<start_of_turn>", "<end_of_turn>")
    bpe = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": model.trainer_spec.unk_piece}
    joining = [{"type": "Replace", "pattern": {"String": WORD_START}, "content": " "}]
    before, after = (
        [settings.content(f"{role}_token")] if settings.values.get(f"add_{role}_token") else []
        for role in ("bos", "eos")
    )
    return {
        "added_tokens": [
            {"content": x.piece, "special": x.type == x.CONTROL or x.piece in turns, "normalized": False}
            for x in model.pieces
            if x.type in (x.CONTROL, x.USER_DEFINED)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START},
        "model": bpe | {"fuse_unk": True, "byte_fallback": True},
        "post_processor": _frame(before, after, ids, settings),
        "decoder": {"type": "Sequence", "decoders": [*joining, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }


def pegasus_first_tokens(settings: TokenizerSettings) -> list[str]:
    masks = ("mask_token_sent", "mask_token") if settings.content("mask_token_sent") else ()
    return [str(settings.content(role)) for role in ("pad_token", "eos_token", *masks)]


def fairseq_pieces(model: Any, settings: TokenizerSettings) -> list[tuple[str, float]]:
    own = [(piece.piece, piece.score) for piece in model.pieces]
    if settings.kind == BARTHEZ:
        return own
    last = settings.last_pieces
    return [*((name, 0.0) for name in _FAIRSEQ_FIRST), *own[3:], *((name, 0.0) for name in last)]


def of_merges(ids: Json, merges: str, settings: TokenizerSettings) -> Json:
    """transformers takes the first line for the version and the last for empty, without looking."""
    lines = merges.split("\n")[1:-1]
    before, after = [settings.content("cls_token")], [settings.content("sep_token")]
    if settings.kind == classes.GPT_2:
        before, after = [settings.content("bos_token")] if settings.values.get("add_bos_token") else [], []
    return {
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": ids, "merges": [line.split() for line in lines if line]},
        "post_processor": _frame(before, after, ids, settings),
        "decoder": {"type": "ByteLevel"},
    }


def of_word_pieces(text: str, settings: TokenizerSettings) -> Json:
    """Of a vocab.txt. The normalizer's other switches are the config's, as they are for a tokenizer.json."""
    ids = {piece: index for index, piece in enumerate(text.removesuffix("\n").split("\n"))}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": settings.content("unk_token")},
        "post_processor": _frame(
            [settings.content("cls_token")], [settings.content("sep_token")], ids, settings
        ),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _frame(
    before: Sequence[str | None], after: Sequence[str | None], ids: Json, settings: TokenizerSettings
) -> Json:
    sides = {"before": before, "after": after}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "before"}}, {}, {"SpecialToken": {"id": "after"}}],
        "special_tokens": {
            side: {"ids": [_id_of(content, ids, settings) for content in contents]}
            for side, contents in sides.items()
        },
    }


def _id_of(content: str | None, ids: Json, settings: TokenizerSettings) -> int:
    tokens = added_tokens.number(settings.declared.values(), settings.special_tokens(), ids, len(ids))
    known = ids | {token.content: token_id for token_id, token in tokens.items()}
    if content is None or content not in known:
        raise Unsupported(f"it frames each text with {content}, which it has no id for")
    return known[content]
