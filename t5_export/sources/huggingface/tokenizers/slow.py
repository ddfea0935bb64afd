"""transformers' slow tokenizers: they cut out added tokens, and give the rest to SentencePiece as it is."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from t5_export.runtime.text.vocabulary import (
    BREAK,
    BYTE_IDS,
    FIRST_BYTE_ID,
    NO_ID,
    TOKEN,
    BadBytes,
    Rule,
    SpecialTokens,
    Stage,
    Vocabulary,
    byte_surface,
)
from t5_export.sources.huggingface.tokenizers import added_tokens, conversion, patterns, piece_models
from t5_export.sources.huggingface.tokenizers.added_tokens import OPENING, AddedToken
from t5_export.sources.huggingface.tokenizers.classes import MULTILINGUAL
from t5_export.sources.huggingface.tokenizers.patterns import (
    DISARM_MARKERS,
    PYTHON_SPACE,
    TEXT_START,
    WORD_START,
    Unsupported,
)
from t5_export.sources.huggingface.tokenizers.piece_models import BYTE_PIECES, Piece
from t5_export.sources.huggingface.tokenizers.settings import TokenizerSettings

Tokens = Mapping[int, AddedToken]

_LANGUAGE_CODE = "(?s)^(>>.*?<<)"
# An added token's surface lies between BREAK and TOKEN. The texts between them are stripped, and all
# are joined by spaces.
_JOIN_RULES = (
    (f"(^|{TOKEN}){PYTHON_SPACE}+", r"\1"),
    (f"{PYTHON_SPACE}+{BREAK}", BREAK),
    (rf"^{BREAK}|{PYTHON_SPACE}+\z", ""),
    (rf"{TOKEN}+\z", ""),
    (f"{TOKEN}{BREAK}?|{BREAK}", " "),
)


def t5(model: Any, settings: TokenizerSettings) -> Vocabulary:
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    listed = [token.content for token in settings.listed_special]
    # Where the list of special tokens lacks the sentinels, they are numbered upward, like any new token.
    sentinels = settings.sentinels if not listed or any("<extra_id_" in name for name in listed) else []
    built_in = {
        len(ids) + index: AddedToken(name, special=True, lstrip=True, rstrip=True)
        for index, name in enumerate(reversed(sentinels))
    }
    tokens = _tokens(built_in | settings.declared, settings, ids)
    if settings.values.get("legacy") is not False:
        return dataclasses.replace(_vocabulary(model, ids, tokens, settings), doubles_end=False)

    # Only the text's start gets a space. A piece without an id keeps SentencePiece from stripping any other.
    model.normalizer_spec.add_dummy_prefix = False
    model.pieces.add(piece=TEXT_START, type=Piece.USER_DEFINED)
    vocabulary = _vocabulary(model, ids, tokens, settings)
    before = [DISARM_MARKERS, (WORD_START, " ")]
    if settings.values.get("add_prefix_space", True):
        before.append(("(?s)^(.)", rf"{WORD_START}\1"))
    special = patterns.any_of(token.content for token in tokens.values() if token.special)
    after = [
        (f"^[{WORD_START} ]({OPENING}(?:{special}){BREAK})", r"\1"),
        (f"(^|{BREAK})([{WORD_START} ])", rf"\1{TEXT_START}\2"),
    ]
    return dataclasses.replace(
        vocabulary,
        stages=(Stage((*before, *_token_rules(tokens, settings), *after)),),
        piece_ids=(*vocabulary.piece_ids[:-1], NO_ID),
        doubles_end=False,
    )


def pegasus(model: Any, settings: TokenizerSettings) -> Vocabulary:
    ids = {piece.piece: index + settings.values["offset"] for index, piece in enumerate(model.pieces)}
    first = [*conversion.pegasus_first_tokens(settings), *settings.reserved]
    built_in = {index: AddedToken(content, special=True) for index, content in enumerate(first)}
    ids |= {content: index for index, content in enumerate(first)}
    return _vocabulary(model, ids, _tokens(settings.declared | built_in, settings, ids), settings)


def fairseq(model: Any, settings: TokenizerSettings) -> Vocabulary:
    ids = {piece: index for index, (piece, _) in enumerate(conversion.fairseq_pieces(model, settings))}
    return _of_fairseq(model, ids, settings)


def bartpho(model: Any, counts: str, settings: TokenizerSettings) -> Vocabulary:
    """Of XLM-RoBERTa's pieces, it numbers only those that dict.txt counts."""
    roles = ("bos_token", "pad_token", "eos_token", "unk_token", "sep_token", "cls_token")
    listed = [line.split()[0] for line in counts.split("\n") if line]
    pieces = [*map(settings.content, roles), *listed, settings.content("mask_token")]
    return _of_fairseq(
        model, {str(piece): index for index, piece in enumerate(dict.fromkeys(pieces))}, settings
    )


def _of_fairseq(model: Any, ids: Mapping[str, int], settings: TokenizerSettings) -> Vocabulary:
    opening = () if settings.kind in MULTILINGUAL else (ids[str(settings.content("cls_token"))],)
    found = _vocabulary(model, ids, _tokens(settings.declared, settings, ids), settings)
    return dataclasses.replace(found, opening=opening)


def m2m(model: Any, ids: Mapping[str, int], settings: TokenizerSettings) -> Vocabulary:
    """Its languages follow vocab.json, whether or not a text may spell them."""
    languages = {token: len(ids) + place for place, token in enumerate(settings.built_in_languages)}
    # Up to 4.33, transformers saved the ids of added tokens, but not those of the languages before them.
    numbered = {**ids, **languages} if settings.declared and not settings.has_token_table else ids
    found = _vocabulary(model, ids, _tokens(settings.declared, settings, numbered), settings)
    size = max(found.size, len(ids) + len(languages))
    return dataclasses.replace(
        found,
        size=size,
        token_ids=tuple((languages | dict(found.token_ids)).items()),
        surfaces=found.surfaces + ("",) * (size - found.size),
    )


def marian(
    source: Any,
    target: Any,
    ids: Mapping[str, int],
    target_ids: Mapping[str, int] | None,
    settings: TokenizerSettings,
) -> Vocabulary:
    """`target_ids` number the decoder's pieces, if `ids` do not.

    Punctuation stays as it is, since transformers never calls the Moses normalizer that it loads.
    """
    tokens = _tokens(settings.declared, settings, ids)

    def side(
        model: Any, ids: Mapping[str, int], tokens: Tokens, special: SpecialTokens | None = None
    ) -> Vocabulary:
        found = _vocabulary(model, ids, tokens, settings, special)
        codes = tuple((text, index) for text, index in ids.items() if re.fullmatch(_LANGUAGE_CODE, text))
        cut_code = Stage(((_LANGUAGE_CODE, rf"{TOKEN}\1{BREAK}"),))
        return dataclasses.replace(found, stages=(*found.stages, cut_code), token_ids=codes + found.token_ids)

    read = side(source, ids, tokens)
    if target_ids is None:
        written = side(target, ids, tokens)
        splitting = dataclasses.replace(written, surfaces=())
        return dataclasses.replace(
            read, target=splitting, surfaces=written.surfaces, bad_bytes=written.bad_bytes
        )
    # transformers numbers the added tokens, the end among them, by the source's file on both sides.
    special = dataclasses.replace(read.special, unknown=target_ids[str(settings.content("unk_token"))])
    numbered = {index: token for index, token in tokens.items() if index <= max(target_ids.values())}
    return dataclasses.replace(read, target=side(target, target_ids, numbered, special))


def byt5(settings: TokenizerSettings) -> Vocabulary:
    entries = (settings.values[role] for role in ("pad_token", "eos_token", "unk_token"))
    built_in = {
        index: AddedToken(entry, lstrip=True, rstrip=True)
        if isinstance(entry, str)
        else AddedToken.from_json(entry)
        for index, entry in enumerate(entries)
    }
    ids = {piece: FIRST_BYTE_ID + byte for piece, byte in BYTE_PIECES.items()}
    tokens = _tokens(built_in | settings.declared, settings, ids)
    special = _special(tokens, settings)
    texts = {i: byte_surface(i - FIRST_BYTE_ID) for i in range(FIRST_BYTE_ID, BYTE_IDS)}
    surfaces = _table(texts | {index: token.content for index, token in tokens.items()}, special)
    return Vocabulary(
        "transformers",
        piece_models.serialized(piece_models.of_bytes()),
        len(surfaces),
        special=special,
        surfaces=surfaces,
        doubles_end=False,
        **_common_fields(tokens, settings),
    )


def _tokens(numbered: Tokens, settings: TokenizerSettings, ids: Mapping[str, int]) -> Tokens:
    known = {**ids, **{token.content: index for index, token in numbered.items()}}
    return added_tokens.number(numbered.values(), settings.special_tokens(), known, max(known.values()) + 1)


def _special(tokens: Tokens, settings: TokenizerSettings) -> SpecialTokens:
    ids: dict[str | None, int] = {token.content: index for index, token in tokens.items()}
    pad, end, unknown = (ids[settings.content(role)] for role in ("pad_token", "eos_token", "unk_token"))
    return SpecialTokens(pad=pad, unknown=unknown, end=end, start=pad, stops=(end,))


def _token_rules(tokens: Tokens, settings: TokenizerSettings) -> Sequence[Rule]:
    if settings.values.get("split_special_tokens"):  # In a slow tokenizer, that goes for every added token.
        return ()
    return added_tokens.slow_rules({token.content: token for token in tokens.values()})


def _common_fields(tokens: Tokens, settings: TokenizerSettings) -> dict[str, Any]:
    ids = tuple((token.content, index) for index, token in tokens.items())
    return {
        "added_tokens": ids,
        "token_ids": ids,
        "stages": (Stage((DISARM_MARKERS, *_token_rules(tokens, settings))),),
        "cuts_start": settings.cuts_start(),
        "cleans_up_spaces": settings.cleans_up_spaces(),
        "follows_slow_tokenizer": True,
    }


def _table(texts: Mapping[int, str], special: SpecialTokens) -> tuple[str, ...]:
    silent = (special.pad, special.end, special.unknown)
    return tuple("" if index in silent else texts.get(index, "") for index in range(max(texts) + 1))


def _vocabulary(
    model: Any,
    ids: Mapping[str, int],
    tokens: Tokens,
    settings: TokenizerSettings,
    special: SpecialTokens | None = None,
) -> Vocabulary:
    if model.denormalizer_spec.precompiled_charsmap:
        raise Unsupported("its SentencePiece model rewrites the output with denormalization rules")
    special = special or _special(tokens, settings)
    every_id = {**ids, **{token.content: index for index, token in tokens.items()}}
    kinds = {piece.piece: piece.type for piece in model.pieces}
    texts = {index: _surface(text, kinds.get(text)) for text, index in ids.items()}
    for index, token in tokens.items():
        is_silent = settings.is_silent(token.content)
        texts[index] = "" if is_silent else f"{BREAK}{token.content}{TOKEN}"
        if is_silent and token.content in ids:
            texts[ids[token.content]] = ""
    surfaces = _table(texts, special)
    return Vocabulary(
        "transformers",
        piece_models.serialized(model),
        len(surfaces),
        special=special,
        piece_ids=tuple(
            special.unknown if p.type == Piece.UNKNOWN else every_id.get(p.piece, special.unknown)
            for p in model.pieces
        ),
        unknown_piece_ids=_unknown_pieces(model, kinds, every_id),
        surfaces=surfaces,
        bad_bytes=BadBytes.MARK_EACH if model.trainer_spec.byte_fallback else BadBytes.DROP,
        output_rules=_JOIN_RULES,
        **_common_fields(tokens, settings),
    )


def _surface(text: str, kind: int | None) -> str:
    if kind == Piece.BYTE:
        return byte_surface(BYTE_PIECES[text])
    return "" if kind == Piece.CONTROL else text.replace(WORD_START, " ")


def _unknown_pieces(
    model: Any, kinds: Mapping[str, int], ids: Mapping[str, int]
) -> tuple[tuple[str, int], ...]:
    """transformers looks up the text of an unknown piece too. Marian's other language often has it."""
    if model.trainer_spec.byte_fallback:
        return ()
    return tuple((text, i) for text, i in ids.items() if text not in kinds and kinds.keys().isdisjoint(text))
