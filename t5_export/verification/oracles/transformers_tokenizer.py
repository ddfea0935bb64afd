"""Loads a source's tokenizer with transformers, as its user would."""

import os
from typing import Any

import transformers

from t5_export.models.base import Source
from t5_export.verification.oracles.transformers_loading import (
    IS_VERSION_5,
    LOCAL,
    read_json,
    saved_by_version_5,
)

_NAMED_TOKENS = ("pad_token", "eos_token", "unk_token", "bos_token")


def load(source: Source) -> Any:
    location = source.vocabulary or source.directory
    if not os.path.isdir(location):
        return _of_one_file(location, source.directory)
    settings = read_json(location, "tokenizer_config.json")
    has_settings = settings or os.path.exists(os.path.join(location, "config.json"))
    # Only version 5 writes a backend, and only version 4 lists the added tokens there.
    is_from_5 = "backend" in settings or (
        "added_tokens_decoder" not in settings and saved_by_version_5(location)
    )
    options = {"extra_special_tokens": {}} if is_from_5 and not IS_VERSION_5 else {}
    loader = transformers.AutoTokenizer if has_settings else transformers.T5TokenizerFast
    tokenizer = loader.from_pretrained(location, **options, **LOCAL)
    path = os.path.join(location, "tokenizer.json")
    if is_from_5 != IS_VERSION_5 and os.path.exists(path):
        # Each version's classes rebuild parts of this file in their own way. As it is, it is the saver's.
        named = {name: str(token) for name in _NAMED_TOKENS if (token := getattr(tokenizer, name))}
        return transformers.PreTrainedTokenizerFast(tokenizer_file=path, **named)
    return tokenizer


def _of_one_file(path: str, model_directory: str) -> Any:
    beside = os.path.dirname(path) or "."
    is_json = path.endswith(".json")
    if not is_json and not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        beside = model_directory
    named = {"tokenizer_file": path} if is_json else {"vocab_file": path, "from_slow": True}
    if not os.path.exists(os.path.join(beside, "tokenizer_config.json")):
        # Unlike from_pretrained(), the constructor puts no space before the first word unless it is told to.
        return transformers.T5TokenizerFast(**named, add_prefix_space=None if is_json else True)
    return transformers.AutoTokenizer.from_pretrained(beside, **named, **LOCAL)
