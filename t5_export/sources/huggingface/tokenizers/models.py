"""The `model` of tokenizer.json, unigram, BPE or WordPiece, as a SentencePiece model."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from t5_export.runtime.text.vocabulary import BREAK, NUL_STAND_IN, TOKEN, UNKNOWN, Rule
from t5_export.sources.huggingface.tokenizers import patterns, piece_models
from t5_export.sources.huggingface.tokenizers.patterns import TEXT_START, Json, Unsupported
from t5_export.sources.huggingface.tokenizers.piece_models import BYTE_PIECES, Piece

# Where two ways to split a word tie, as in "00000", transformers takes the first. SentencePiece adds in
# float32, so its rounding would decide, unless the scores are coarse enough for their sums to be exact.
_SCORE_STEP = 2.0**-16
_MOST_REPEATS = 1000  # That RE2 counts.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# GPT-2 writes each byte as a printable character.
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


@dataclasses.dataclass(frozen=True)
class ConvertedModel:
    model: Any
    piece_ids: tuple[int, ...] = ()
    rules: tuple[Rule, ...] = ()  # For characters that it has no piece for.


def kind(model: Json) -> str:
    """Early files do not name it."""
    found = model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    if found not in ("Unigram", "BPE", "WordPiece"):
        raise Unsupported(f"it is a {found} model")
    return found


def pieces(model: Json) -> dict[int, str]:
    if kind(model) != "Unigram":
        return {index: piece for piece, index in model["vocab"].items()}
    return {index: piece for index, (piece, _) in enumerate(model["vocab"])}


def unknown_id(model: Json) -> int | None:
    return model["unk_id"] if kind(model) == "Unigram" else model["vocab"].get(model.get("unk_token"))


def splitter(model: Json, reads_bytes: bool, unknown: int) -> ConvertedModel:
    if kind(model) == "WordPiece":
        if reads_bytes:
            raise Unsupported("it is a WordPiece model of bytes")
        return _word_pieces(model)
    found = _bpe(model, reads_bytes, unknown) if kind(model) == "BPE" else _unigram(model)
    if model.get("byte_fallback"):
        byte_pieces = [piece for piece in found.model.pieces if piece.piece in BYTE_PIECES]
        if 0 < len(byte_pieces) < len(BYTE_PIECES):
            raise Unsupported(f"it falls back to bytes, and has only {len(byte_pieces)} of them")
        found.model.trainer_spec.byte_fallback = bool(byte_pieces)
        for piece in byte_pieces:
            piece.type = Piece.BYTE
    if reads_bytes:
        found.model.normalizer_spec.precompiled_charsmap = _byte_map(model)
    return found


def _unigram(description: Json) -> ConvertedModel:
    if description["unk_id"] is None:
        raise Unsupported("it has no unknown token")
    model = piece_models.empty()
    for piece, score in description["vocab"]:
        model.pieces.add(piece=piece, score=round(score / _SCORE_STEP) * _SCORE_STEP)
    model.pieces[description["unk_id"]].type = Piece.UNKNOWN
    return ConvertedModel(model)


def _word_pieces(description: Json) -> ConvertedModel:
    """A model of characters takes the longest user-defined piece at each place, which is WordPiece's rule.

    TEXT_START marks the start of a word, and the pieces that may stand there.
    """
    if (unknown := unknown_id(description)) is None:
        raise Unsupported("it has no unknown token")
    prefix, longest = (
        description.get("continuing_subword_prefix", "##"),
        description.get("max_input_chars_per_word", 100),
    )
    if not 0 < longest < _MOST_REPEATS:
        raise Unsupported(f"its words may have {longest} characters")
    vocab = {piece: index for piece, index in description["vocab"].items() if piece and "\0" not in piece}
    ids = {TEXT_START + piece: index for piece, index in vocab.items()}
    ids |= {
        rest: index
        for piece, index in vocab.items()
        if piece.startswith(prefix) and (rest := piece[len(prefix) :])
    }
    model = piece_models.empty()
    model.trainer_spec.model_type = model.trainer_spec.CHAR
    model.pieces.add(piece=BREAK, type=Piece.UNKNOWN)
    model.pieces.add(piece=TOKEN)  # A model needs one ordinary piece.
    for piece in ids:
        model.pieces.add(piece=piece, type=Piece.USER_DEFINED)
    rules = ((f"[^{BREAK}]{{{longest + 1},}}", UNKNOWN), (f"([^{BREAK}]+)", rf"{TEXT_START}\1"))
    return ConvertedModel(model, (unknown, unknown, *ids.values()), rules)


def _bpe(description: Json, reads_bytes: bool, unknown: int) -> ConvertedModel:
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if description.get(key):
            raise Unsupported(f"its BPE has a {key}")
    ids: dict[str, int] = description["vocab"]
    if description.get("byte_fallback") and BYTE_PIECES.keys() & ids.keys():
        # The first Gemmas have a tab in the place of its byte, which no text then needs.
        ids = ids | {
            piece: unknown
            for piece, byte in BYTE_PIECES.items()
            if piece not in ids and byte < 0x80 and chr(byte) in ids
        }
    scores = description.get("scores") or _scores_of_merges(description)
    falls_back = description.get("byte_fallback") and BYTE_PIECES.keys() <= ids.keys()
    kept = [
        p
        for p in ids
        if p in scores or len(p) == 1 or (description.get("byte_fallback") and p in BYTE_PIECES)
    ]
    model = piece_models.empty()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.pieces.add(piece=BREAK, type=Piece.UNKNOWN)
    model.pieces.add(piece=TOKEN)  # An unknown character that stays apart from its neighbours.
    for piece in kept:
        model.pieces.add(piece=piece, score=scores.get(piece, 0))
    rules: tuple[Rule, ...] = ()
    if not (reads_bytes or falls_back or _fuses_unknown(description)):
        alphabet = patterns.members(piece for piece in ids if len(piece) == 1)
        # A segment that starts with TOKEN is looked up, and this one is found nowhere.
        unknown_segment = "" if unknown_id(description) is None else f"{BREAK}{TOKEN}{BREAK}"
        rules = ((f"[^{alphabet}{BREAK}]", unknown_segment),)
    return ConvertedModel(model, (unknown, unknown, *(ids[piece] for piece in kept)), rules)


def _fuses_unknown(description: Json) -> bool:
    return kind(description) == "Unigram" or (
        description.get("fuse_unk", False) and unknown_id(description) is not None
    )


def _scores_of_merges(description: Json) -> dict[str, float]:
    """SentencePiece joins any two neighbours that spell a piece, where transformers joins only listed pairs.

    The two agree once each piece is ranked by the merge that ends its own splitting, and those that
    their own splitting never reaches are left out.
    """
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in description["merges"])
    ranks = {(left, right): rank for rank, (left, right) in enumerate(pairs)}
    scores: dict[str, float] = {}
    for piece in (piece for piece in description["vocab"] if len(piece) > 1):
        if (rank := _last_merge(piece, ranks)) is not None:
            scores[piece] = -rank
    if description.get("ignore_merges") and {left + right for left, right in ranks} - scores.keys():
        raise Unsupported("its BPE sets ignore_merges, and has pieces that no merge reaches")
    return scores


def _last_merge(piece: str, ranks: Mapping[tuple[str, str], int]) -> float | None:
    parts, best = list(piece), math.inf
    while len(parts) > 1:
        found = [ranks.get(pair, math.inf) for pair in itertools.pairwise(parts)]
        if (best := min(found)) == math.inf:
            return None
        index = found.index(best)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return best


def _byte_map(description: Json) -> bytes:
    """From Latin-1 to GPT-2's characters. transformers drops those it lacks, if it has no unknown token."""
    present = set(pieces(description).values())
    missing = "" if unknown_id(description) is None else TOKEN
    changes = {
        chr(byte) if byte else NUL_STAND_IN: new if new in present or _fuses_unknown(description) else missing
        for new, byte in BYTE_OF_CHARACTER.items()
    }
    return piece_models.compile_map({old: new for old, new in changes.items() if old != new})
