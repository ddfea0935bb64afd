"""Finds the languages that a checkpoint translates between, and those that it takes when none is named."""

import dataclasses
import re
from collections.abc import Mapping

from t5_export.models import language_names
from t5_export.models.decoding import Decoding
from t5_export.runtime.api.languages import ANY, UNTAGGED, Languages, Pair
from t5_export.runtime.text.vocabulary import Vocabulary
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.tokenizers import classes
from t5_export.sources.huggingface.tokenizers.settings import TokenizerSettings
from t5_export.sources.notes import Notes


def read(
    tokenizer_folder: Folder, config: Config, vocabulary: Vocabulary, notes: Notes
) -> tuple[Decoding, Vocabulary]:
    """`vocabulary` has the start and forced tokens of the checkpoint's generation settings already.

    In the one that comes back, no language's token gives any text.
    """
    settings = TokenizerSettings(tokenizer_folder, config.values)
    ids = dict(vocabulary.added_tokens) | dict(vocabulary.token_ids)
    if settings.kind == classes.MARIAN:
        return Decoding(languages=_of_marian(settings, ids)), vocabulary
    if settings.kind not in classes.MULTILINGUAL:
        prompts = _prompts(config.values.get("task_specific_params"))
        return Decoding(languages=language_names.of_madlad(vocabulary) or _of_pairs(prompts)), vocabulary
    decoding = _of_tokens(settings, config, vocabulary, ids, notes)
    silent = {language.token for language in (decoding.languages or Languages()).known}
    surfaces = tuple("" if token in silent else text for token, text in enumerate(vocabulary.surfaces))
    return decoding, dataclasses.replace(vocabulary, surfaces=surfaces)


def _of_tokens(
    settings: TokenizerSettings, config: Config, vocabulary: Vocabulary, ids: Mapping[str, int], notes: Notes
) -> Decoding:
    special = vocabulary.special
    is_m2m = settings.kind == classes.M2M
    tokens = {
        text.strip("_") if is_m2m else text: token
        for text, token in sorted(ids.items(), key=lambda entry: entry[1])
        if settings.is_language(text, opens_outputs=token in (special.start, special.forced_first))
    }
    codes: dict[int | None, str] = {token: code for code, token in tokens.items()}
    started, forced = codes.get(special.start), codes.get(special.forced_first)
    comes_last = settings.kind == classes.MBART or (
        settings.kind == classes.NLLB and bool(settings.values.get("legacy_behaviour"))
    )
    starts = bool(started) or (comes_last and config.family.starts_with_last_label and not forced)
    source, target = (settings.values.get(key) for key in ("src_lang", "tgt_lang"))
    source, target = (code if isinstance(code, str) and code in tokens else None for code in (source, target))
    if special.forced_first is not None and not starts:
        target = forced or UNTAGGED  # generate() starts with this token, whatever tgt_lang says.
    target = started or target
    if named := [
        f"{side}_language {code}" for side, code in (("source", source), ("target", target)) if code
    ]:
        notes.append(
            f"The checkpoint's own default is {' and '.join(named)}. A flag or a request overrules it."
        )
    languages = Languages(
        language_names.named(tokens), token_comes_last=comes_last, token_starts_decoder=starts
    )
    return Decoding(languages=languages, source_language=source, target_language=target)


def _of_marian(settings: TokenizerSettings, ids: Mapping[str, int]) -> Languages | None:
    """OPUS-MT names a group of languages as it names one, and has tags only for several targets."""
    source, target = (str(settings.values.get(key) or "") for key in ("source_lang", "target_lang"))
    source = source if language_names.is_one_language(source) else ANY
    tags = [found[1] for text in ids if (found := re.fullmatch(r">>([\w-]+)<<", text, re.ASCII))]
    if len(tags) > 1:
        return _of_pairs([Pair(source, code, f">>{code}<< ") for code in sorted(tags)], is_tagged=True)
    if tags and not language_names.is_one_language(target):
        return _of_pairs([Pair(source, tags[0], f">>{tags[0]}<< ")])
    return _of_pairs([Pair(source, target, "")] if target else [])


def _prompts(tasks: object) -> list[Pair]:
    """What transformers' translation pipeline puts before a text."""
    return [
        Pair(found[1], found[2], task["prefix"])
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (found := re.fullmatch(r"translation_(\w+?)_to_(\w+)", name, re.ASCII))
        and isinstance(task, dict)
        and isinstance(task.get("prefix"), str)
    ]


def _of_pairs(pairs: list[Pair], is_tagged: bool = False) -> Languages | None:
    return language_names.of_pairs(pairs, is_tagged) if pairs else None
