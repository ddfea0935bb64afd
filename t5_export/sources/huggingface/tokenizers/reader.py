"""Reads a checkpoint's tokenizer files, with the precedence that transformers' AutoTokenizer gives them.

That is the fast tokenizer, with these exceptions. ByT5, Marian, M2M-100 and BARTpho have only a slow one.
And where a SentencePiece file has no tokenizer.json beside it, training had the slow one, which is followed
if the fast one would lose something: bytes, a model of characters or words, or an added token.

transformers 5 has one tokenizer for each model and saves all of it, so its tokenizer.json is taken as it is.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.errors import InputError
from t5_export.runtime.text.vocabulary import Vocabulary
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.tokenizers import classes, conversion, fast, piece_models, slow
from t5_export.sources.huggingface.tokenizers.classes import BART, BERT, BYT5, GPT_2, M2M, MARIAN, PEGASUS, T5
from t5_export.sources.huggingface.tokenizers.patterns import Json, Unsupported
from t5_export.sources.huggingface.tokenizers.settings import TokenizerSettings
from t5_export.sources.notes import Notes
from t5_export.system import files

_FAIRSEQ_PIECES = "sentencepiece.bpe.model"
_PIECE_FILES = {T5: "spiece.model", PEGASUS: "spiece.model", classes.GEMMA: "tokenizer.model"}
_PIECE_FILES |= dict.fromkeys((*classes.FAIRSEQ, classes.BARTHEZ), _FAIRSEQ_PIECES)
_TELLING_FILES = (
    "tokenizer.json",
    *dict.fromkeys(_PIECE_FILES.values()),
    "merges.txt",
    "source.spm",
    "vocab.txt",
)


def has_tokenizer(folder: Folder, config: Mapping[str, Any]) -> bool:
    return any(map(folder.find, _TELLING_FILES)) or (
        classes.name_of(folder.json("tokenizer_config.json"), config) == "ByT5Tokenizer"
    )


def read(
    folder: Folder, config: Mapping[str, Any], replacement: str | None = None, notes: Notes | None = None
) -> Vocabulary:
    """`replacement` is a file that takes the place of the folder's tokenizer.json and SentencePiece file."""
    where, notes = replacement or folder.name, Notes() if notes is None else notes
    try:
        settings = TokenizerSettings(folder, config)
        settings.account_for_the_rest(notes)
        return _read(folder, settings, replacement, notes)
    except Unsupported as error:
        raise InputError(
            f"the tokenizer of {where} cannot be exported: {error}.\ndocs/tokenizers.md lists those that can."
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, StopIteration) as error:
        raise InputError(
            f"the tokenizer files of {where} are damaged ({type(error).__name__}: {error}).\n"
            "Copy them again, or name a SentencePiece file with --vocabulary."
        ) from error


def without_spare_token(vocabulary: Vocabulary, embedding_rows: int, notes: list[str]) -> Vocabulary:
    """BART's summarizers and Gemma 3 have no row for their last token, on which transformers fails."""
    spare = ("<mask>" if vocabulary.reads_bytes else "<image_soft_token>", embedding_rows)
    if (
        not vocabulary.piece_ids
        or vocabulary.size != embedding_rows + 1
        or spare not in vocabulary.added_tokens
    ):
        return vocabulary
    notes.append(f"The embedding has no row for {spare[0]}, so in a text it counts as unknown.")
    unknown = vocabulary.special.unknown

    def known(token_id: int) -> int:
        return unknown if token_id == embedding_rows else token_id

    return dataclasses.replace(
        vocabulary,
        size=embedding_rows,
        added_tokens=tuple(token for token in vocabulary.added_tokens if token != spare),
        token_ids=tuple((text, known(token_id)) for text, token_id in vocabulary.token_ids),
        piece_ids=tuple(map(known, vocabulary.piece_ids)),
        surfaces=vocabulary.surfaces[:embedding_rows],
    )


def _read(folder: Folder, settings: TokenizerSettings, replacement: str | None, notes: Notes) -> Vocabulary:
    if replacement and replacement.endswith(".json"):
        return fast.vocabulary(_json(replacement), settings, notes)
    if replacement:
        if settings.kind not in (*_PIECE_FILES, BYT5, classes.GENERIC):
            raise InputError(
                f"a {settings.class_name} cannot be read from {replacement} alone.\n"
                "Give --vocabulary the directory that holds all of its files."
            )
        return _of_sentencepiece(replacement, settings, notes, may_be_slow=True)
    if only_slow := _of_a_slow_class(folder, settings):
        return only_slow
    if path := folder.find("tokenizer.json"):
        return _of_description(path, folder, settings, notes)
    if settings.kind in (BART, GPT_2):
        ids, merges = _json(_needed(folder, "vocab.json")), _text(_needed(folder, "merges.txt"))
        return fast.vocabulary(conversion.of_merges(ids, merges, settings), settings, notes)
    if settings.kind == BERT:
        lines = _text(_needed(folder, "vocab.txt"))
        return fast.vocabulary(conversion.of_word_pieces(lines, settings), settings, notes)
    if settings.kind not in _PIECE_FILES:
        raise Unsupported(
            f"it is a {settings.class_name} that was saved without tokenizer.json. "
            "To get one, load it with AutoTokenizer and call save_pretrained()"
        )
    return _of_sentencepiece(_needed(folder, _PIECE_FILES[settings.kind]), settings, notes, may_be_slow=True)


def _of_a_slow_class(folder: Folder, settings: TokenizerSettings) -> Vocabulary | None:
    def pieces(name: str) -> Any:
        return piece_models.read(_needed(folder, name))

    if settings.kind == BYT5:
        return slow.byt5(settings)
    if settings.kind == MARIAN:
        source, target, ids = pieces("source.spm"), pieces("target.spm"), _json(_needed(folder, "vocab.json"))
        is_separate = settings.values.get("separate_vocabs")
        target_ids = _json(_needed(folder, "target_vocab.json")) if is_separate else None
        return slow.marian(source, target, ids, target_ids, settings)
    if settings.kind == M2M:
        return slow.m2m(pieces(_FAIRSEQ_PIECES), _json(_needed(folder, "vocab.json")), settings)
    if settings.kind == classes.BARTPHO:
        return slow.bartpho(pieces(_FAIRSEQ_PIECES), _text(_needed(folder, "dict.txt")), settings)
    return None


def _of_description(path: str, folder: Folder, settings: TokenizerSettings, notes: Notes) -> Vocabulary:
    # With this setting, T5TokenizerFast converts the SentencePiece file again.
    converts = settings.kind == T5 and settings.values.get("add_prefix_space") is not None
    try:
        if converts and not settings.is_from_version_5 and (pieces := folder.find("spiece.model")):
            return _of_sentencepiece(pieces, settings, notes, may_be_slow=False)
        return fast.vocabulary(_json(path), settings, notes)
    except fast.TokenErased:
        if settings.kind not in _PIECE_FILES or not (pieces := folder.find(_PIECE_FILES[settings.kind])):
            raise
        return _of_sentencepiece(pieces, settings, notes, may_be_slow=True)


def _of_sentencepiece(path: str, settings: TokenizerSettings, notes: Notes, may_be_slow: bool) -> Vocabulary:
    model = piece_models.read(path)
    if settings.kind == classes.GEMMA:
        return fast.vocabulary(conversion.of_gemma_pieces(model, settings), settings, notes)
    if loss := _lost_by_conversion(model, settings, may_be_slow):
        notes.append(
            f"The export follows transformers' slow tokenizer (use_fast=False): the fast one {loss}."
        )
        if settings.kind in (*classes.FAIRSEQ, classes.BARTHEZ):
            return slow.fairseq(model, settings)
        return (slow.pegasus if settings.kind == PEGASUS else slow.t5)(model, settings)
    return fast.vocabulary(conversion.of_sentencepiece(model, settings), settings, notes)


def _lost_by_conversion(model: Any, settings: TokenizerSettings, may_be_slow: bool) -> str | None:
    trained = model.trainer_spec
    if trained.model_type not in (trained.UNIGRAM, trained.BPE):
        return f"cannot read a {trained.ModelType.Name(trained.model_type).lower()} model"
    if not may_be_slow:
        return None
    if trained.byte_fallback:
        return "does not fall back to bytes"
    if trained.treat_whitespace_as_suffix:
        return "does not put spaces at the end of pieces"
    pieces = {piece.piece for piece in model.pieces}
    for token in settings.declared.values():
        has_odd_spaces = token.content != " ".join(token.content.split())
        is_dropped = settings.kind == PEGASUS and not token.special and token.content not in pieces
        if (token.normalized and has_odd_spaces) or is_dropped:
            return f"loses the added token {token.content!r}"
    return None


def _needed(folder: Folder, name: str) -> str:
    if (path := folder.find(name)) is None:
        raise InputError(
            f"the tokenizer of {folder.name} lacks {name}.\n"
            "Copy it there, or give --vocabulary the directory or hub name of the base model."
        )
    return path


def _json(path: str) -> Json:
    files.refuse_lfs_pointer(path)
    return files.read_json(path)


def _text(path: str) -> str:
    files.refuse_lfs_pointer(path)
    return files.read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
