"""Loads a source's tokenizer with transformers, as its user would. The files alone decide which one."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection
from typing import Any

import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

from t5_export.models.base import Source
from t5_export.runtime.api.languages import UNTAGGED
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.verification.oracles.transformers_loading import (
    IS_VERSION_5,
    LOCAL,
    read_json,
    saved_by_version_5,
)

_NAMED_TOKENS = ("pad_token", "eos_token", "unk_token", "bos_token")
_KEPT_SETTINGS = ("add_prefix_space", "truncation_side", "split_special_tokens")
_PIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
_VOCABULARY_FILES = (
    "tokenizer.json",
    *_PIECE_FILES,
    "merges.txt",
    "tokenizer.model",
    "source.spm",
    "vocab.txt",
)


def location_of(source: Source) -> str:
    """The user's own choice, or else the nearest: with the weights, the model or a Trainer's whole run."""
    if source.vocabulary:
        return source.vocabulary
    run = os.path.dirname(source.directory.rstrip("/")) or "."
    for directory in filter(None, (source.weights, source.directory, run)):
        names = ("tokenizer_config.json", "config.json")[: 2 if directory == source.directory else 1]
        classes = [str(read_json(directory, name).get("tokenizer_class")) for name in names]
        if _file_in(directory, _VOCABULARY_FILES) or "ByT5Tokenizer" in classes:
            return directory
    return source.directory


def load(source: Source, declined: Collection[str] = ()) -> Any:
    """`declined` are the settings that the user chose to do without."""
    tokenizer = _as_trained(source)
    if "dropout" in declined and tokenizer.is_fast:
        tokenizer.backend_tokenizer.model.dropout = None
    for name in (
        ("sp_model", "spm_source", "spm_target", "current_spm") if "sp_model_kwargs" in declined else ()
    ):
        if processor := getattr(tokenizer, name, None):
            processor.Init(model_proto=processor.serialized_model_proto())
    return tokenizer


def with_languages(tokenizer: Any, network: Any, source: str, target: str) -> dict[str, int]:
    """Turns the tokenizer to a pair of its own codes. Returns what generate() must be told of the target.

    Only mBART-25 is trained to start from the language. A checkpoint that names one shows its own way.
    """
    is_told = target not in ("", UNTAGGED)
    tokenizer.src_lang, tokenizer.tgt_lang = source, target if is_told else source
    if not is_told:
        return {}
    labels, languages = tokenizer(text_target="")["input_ids"], _language_ids(tokenizer)
    (token,) = set(labels) - {tokenizer.eos_token_id}
    own = network.generation_config
    is_rotated = network.config.model_type == "mbart" and labels[-1] == token
    if own.decoder_start_token_id in languages or (is_rotated and own.forced_bos_token_id not in languages):
        return {"decoder_start_token_id": token}
    return {"forced_bos_token_id": token}


def name_openings_and_stops(tokenizer: Any, network: Any) -> None:
    """A special token that a translator's outputs open with is a language, however it is spelled."""
    own = network.generation_config
    opening = {own.decoder_start_token_id, own.forced_bos_token_id} & set(tokenizer.all_special_ids)
    tokenizer.opening_ids = opening - {getattr(tokenizer, f"{name}_id") for name in _NAMED_TOKENS}
    tokenizer.stop_ids = set(own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id])


def silent_ids(tokenizer: Any) -> set[int | None]:
    """Those that an export does not write: what skip_special_tokens drops, less sentinels and the like."""
    silent = {getattr(tokenizer, f"{name}_id") for name in _NAMED_TOKENS} | set(tokenizer("")["input_ids"])
    if tokenizer.is_fast:
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        silent |= special & vars(tokenizer).get("stop_ids", set())
    is_bert = hasattr(tokenizer, "do_lower_case") and tokenizer.eos_token is None
    if is_bert or _has_languages(tokenizer):
        silent |= {tokenizer.cls_token_id, tokenizer.mask_token_id}
    if own_ids := getattr(tokenizer, "target_encoder", None):  # Marian's separate_vocabs.
        silent |= {own_ids.get(getattr(tokenizer, name)) for name in _NAMED_TOKENS}
    return silent | _language_ids(tokenizer)


def _has_languages(tokenizer: Any) -> bool:
    return hasattr(type(tokenizer), "src_lang")


def _language_ids(tokenizer: Any) -> set[int]:
    """Such a tokenizer's special tokens are its languages, but for those that have a role or brackets."""
    if not _has_languages(tokenizer):
        return set()
    added = tokenizer.added_tokens_decoder
    named = {index for index, token in added.items() if token.special and token.content[0] not in "<["}
    return (
        named
        | vars(tokenizer).get("opening_ids", set())
        | set(getattr(tokenizer, "lang_code_to_id", {}).values())
    )


def erased_token(fast: Any) -> str | None:
    """An added token of which the normalizer leaves nothing."""
    normalizer = fast.backend_tokenizer.normalizer
    contents = [token.content for token in fast.added_tokens_decoder.values() if token.normalized]
    return next((text for text in contents if normalizer and not normalizer.normalize_str(text)), None)


def _file_in(directory: str, names: Collection[str]) -> str | None:
    return next(filter(os.path.exists, (os.path.join(directory, name) for name in names)), None)


def _trainer_spec(path: str) -> Any:
    with open(path, "rb") as stream:
        return sentencepiece_model_pb2.ModelProto.FromString(stream.read()).trainer_spec


def _as_trained(source: Source) -> Any:
    """The fast tokenizer, unless training had the slow one and converting that loses something."""
    location = location_of(source)
    pieces = _file_in(location, _PIECE_FILES) if os.path.isdir(location) else location
    if pieces is None or pieces.endswith(".json") or _is_gemma(source.directory):
        return as_saved(source, is_slow=False)
    was_slow = not _file_in(location, ["tokenizer.json"])
    if was_slow:
        trained = _trainer_spec(pieces)
        is_convertible = trained.model_type in (trained.UNIGRAM, trained.BPE)
        if trained.byte_fallback or trained.treat_whitespace_as_suffix or not is_convertible:
            return as_saved(source, is_slow=True)
    fast = as_saved(source, is_slow=False)
    if fast.is_fast and (erased_token(fast) or (was_slow and _loses_added_token(fast, location))):
        return as_saved(source, is_slow=True)
    return fast


def _is_gemma(model_directory: str) -> bool:
    """Its fast tokenizer keeps the fallback to bytes."""
    return "gemma" in str(read_json(model_directory, "config.json").get("model_type"))


def _loses_added_token(fast: Any, location: str) -> bool:
    directory = location if os.path.isdir(location) else os.path.dirname(location)
    table = read_json(directory, "tokenizer_config.json").get("added_tokens_decoder", {})
    saved = {x["content"]: int(token) for token, x in table.items() if not x.get("special")}
    saved = saved if table else read_json(directory, "added_tokens.json")
    normalized = [x.content for x in fast.added_tokens_decoder.values() if x.normalized]
    has_lost_spaces = any(text != " ".join(text.split()) for text in normalized)
    ordinary = saved.keys() - set(fast.all_special_tokens)
    return has_lost_spaces or any(fast.convert_tokens_to_ids(text) != saved[text] for text in ordinary)


def as_saved(source: Source, is_slow: bool) -> Any:
    location = location_of(source)
    if not os.path.isdir(location):
        return _of_one_file(location, source.directory, is_slow)
    settings = read_json(location, "tokenizer_config.json")
    has_settings = settings or "model_type" in read_json(location, "config.json")
    # Only version 5 writes a backend, and only version 4 lists the added tokens there.
    is_from_5 = "backend" in settings or (
        "added_tokens_decoder" not in settings and saved_by_version_5(location)
    )
    options: dict[str, Any] = {"extra_special_tokens": {}} if is_from_5 and not IS_VERSION_5 else {}
    loader = transformers.AutoTokenizer if has_settings else _t5_class(is_slow)
    if settings.get("tokenizer_class") == "TokenizersBackend" and not IS_VERSION_5:
        loader = transformers.PreTrainedTokenizerFast  # Its name in version 4.
    path = os.path.join(location, "tokenizer.json")
    named_class = settings.get("tokenizer_class") or read_json(location, "config.json").get("tokenizer_class")
    if named_class == "NllbTokenizer" and "added_tokens_decoder" not in settings and not os.path.exists(path):
        return _nllb_of_4_33(location, is_slow)
    tokenizer = loader.from_pretrained(location, use_fast=not is_slow, **options, **LOCAL)
    if IS_VERSION_5 and tokenizer.is_fast and (is_slow or not os.path.exists(path)):
        _require_usual_t5(os.path.join(location, "spiece.model"), settings, is_slow)
    if is_from_5 != IS_VERSION_5 and os.path.exists(path) and not is_slow and _has_languages(tokenizer):
        tokenizer._tokenizer = tokenizers.Tokenizer.from_file(path)  # The class is needed to frame each text.
    elif is_from_5 != IS_VERSION_5 and os.path.exists(path) and not is_slow:
        # Each version's classes rebuild parts of this file in their own way. As it is, it is the saver's.
        named = {name: str(token) for name in _NAMED_TOKENS if (token := getattr(tokenizer, name))}
        named |= {name: settings[name] for name in _KEPT_SETTINGS if settings.get(name) is not None}
        return transformers.PreTrainedTokenizerFast(tokenizer_file=path, **named)
    return tokenizer


def _nllb_of_4_33(location: str, is_slow: bool) -> Any:
    """Such a release saved no ids for its languages and its mask. Later ones must be told them."""
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    added = read_json(location, "added_tokens.json")
    codes = list(FAIRSEQ_LANGUAGE_CODES)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        listed = read_json(location, name).get("additional_special_tokens") or ()
        codes += [code for code in listed if code not in codes]
    pieces = os.path.join(location, "sentencepiece.bpe.model")
    first = len(sentencepiece.SentencePieceProcessor(model_file=pieces)) + 1
    unsaved = [token for token in (*codes, "<mask>") if token not in added]
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(pieces, directory)
        for name, content in {
            "added_tokens.json": {token: number for number, token in enumerate(unsaved, first)} | added,
            "tokenizer_config.json": read_json(location, "tokenizer_config.json")
            | {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": codes},
        }.items():
            with open(os.path.join(directory, name), "w", encoding="utf-8") as file:
                json.dump(content, file)
        return transformers.AutoTokenizer.from_pretrained(directory, use_fast=not is_slow, **LOCAL)


def _t5_class(is_slow: bool) -> Any:
    return transformers.T5Tokenizer if is_slow else transformers.T5TokenizerFast


def _require_usual_t5(path: str, settings: dict[str, Any], is_slow: bool) -> None:
    """Version 5 reads a SentencePiece file as if it were T5's, and has no slow tokenizer for one."""
    if not os.path.exists(path):
        return
    trained = _trainer_spec(path)
    is_usual = trained.model_type == trained.UNIGRAM and trained.unk_id == SpecialTokens().unknown
    if is_slow or not is_usual or False in (settings.get("legacy"), settings.get("add_prefix_space")):
        raise ValueError("version 5 does not tokenize with this spiece.model as version 4 did")


def _of_one_file(path: str, model_directory: str, is_slow: bool) -> Any:
    beside = os.path.dirname(path) or "."
    is_json = path.endswith(".json")
    if not is_json and not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        beside = model_directory
    if IS_VERSION_5 and not is_json and not _is_gemma(model_directory):
        _require_usual_t5(path, read_json(beside, "tokenizer_config.json"), is_slow)
    is_slow = is_slow and not is_json
    named = {"tokenizer_file": path} if is_json else {"vocab_file": path, "from_slow": not is_slow}
    if not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        if _is_gemma(model_directory):
            return transformers.GemmaTokenizerFast(**named)
        # Unlike from_pretrained(), the constructor puts no space before the first word unless it is told to.
        return _t5_class(is_slow)(**named, add_prefix_space=None if is_json else True)
    return transformers.AutoTokenizer.from_pretrained(beside, use_fast=not is_slow, **named, **LOCAL)
