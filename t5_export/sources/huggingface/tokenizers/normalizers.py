"""The `normalizer` of tokenizer.json, as stages."""

import base64
import functools
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import sentencepiece

from t5_export.runtime.text.vocabulary import Rule, Stage, rewrite
from t5_export.sources.huggingface.tokenizers import patterns, piece_models
from t5_export.sources.huggingface.tokenizers.patterns import SPACE, TEXT_START, Json, Unsupported

# Alternatives of repeated plain characters and white space, which every dialect reads alike.
_PORTABLE_REGEX = re.compile(
    r"(?:(?:[\w \t\r\n\u2581]|\\[snrt])(?:\+|\{[1-9]\d?(?:,\d{0,2})?\})?(?:\|(?=.))?)+"
)
_IDEOGRAPHS = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)
_NMT_RULES = (
    (r"[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]", ""),
    ("[\t\n\x0c\r\u1680\u200b-\u200f\u2028\u2029\u2581\ufeff\ufffd]", " "),
)


def stages(normalizer: Json | None) -> list[Stage]:
    """At least one, so that the caller can add its own rules to the last."""
    found = [Stage(())]
    for step in (part for whole in patterns.steps(normalizer, "normalizers") for part in _parts(whole)):
        if step["type"] == "Precompiled":
            character_map = base64.b64decode(step["precompiled_charsmap"] or "")
        else:
            character_map = _character_map(step["type"])
        if character_map:
            found.append(Stage((), piece_models.normalizer(character_map)))
        elif step["type"] != "Precompiled":
            found[-1] = with_rules(found[-1], _rules(step))
    return [stage for stage in found if stage.rules or stage.normalizer] or found


def _parts(step: Json) -> list[Json]:
    """BERT's normalizer has a switch for each of several steps."""
    if step["type"] != "BertNormalizer":
        return [step]
    strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
    switches: list[tuple[Json, bool]] = [
        ({"type": "clean_text"}, step["clean_text"]),
        ({"type": "handle_chinese_chars"}, step["handle_chinese_chars"]),
        ({"type": "NFD"}, strips),
        ({"type": "StripAccents", "marks": "Mn"}, strips),
        ({"type": "Lowercase"}, step["lowercase"]),
    ]
    return [part for part, is_on in switches if is_on]


def with_rules(stage: Stage, rules: Sequence[Rule]) -> Stage:
    return Stage((*stage.rules, *rules), stage.normalizer)


def as_function(steps: Sequence[Stage]) -> Callable[[str], str]:
    processors = [
        s.normalizer and sentencepiece.SentencePieceProcessor(model_proto=s.normalizer) for s in steps
    ]

    def normalize(text: str) -> str:
        processor: Any
        for stage, processor in zip(steps, processors, strict=True):
            text = rewrite(processor.decode(processor.encode(text)) if processor else text, stage.rules)
        return text

    return normalize


def _rules(step: Json) -> Sequence[Rule]:
    if step["type"] == "Strip":
        sides = {"strip_left": f"^{SPACE}+", "strip_right": rf"{SPACE}+\z"}
        return [(pattern, "") for side, pattern in sides.items() if step[side]]
    if step["type"] == "Replace":
        return [(_pattern(step["pattern"]), patterns.replacement(step["content"]))]
    if step["type"] == "Prepend":
        return [(f"^({TEXT_START}?)([^{TEXT_START}])", rf"\1{_not_a_group(step['prepend'])}\2")]
    if step["type"] == "StripAccents":
        return [(f"[{patterns.category_members(step.get('marks', 'M'))}]", "")]
    if step["type"] == "clean_text":
        unprintable = (
            r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f" + "\x80-\x9f\ufffd" + patterns.category_members("Cf", "Co")
        )
        return [(f"[{unprintable}]", ""), (SPACE, " ")]
    if step["type"] == "handle_chinese_chars":
        return [(f"([{_IDEOGRAPHS}])", r" \1 ")]
    if step["type"] == "Nmt":
        return _NMT_RULES
    raise Unsupported(f"it normalizes text with a {step['type']} step")


def _not_a_group(prefix: str) -> str:
    if prefix[:1].isdigit():  # Python would read it as part of the group's number.
        raise Unsupported(f"it puts {prefix!r} before each text")
    return patterns.replacement(prefix)


def _pattern(pattern: Json) -> str:
    if pattern.get("String"):
        return patterns.literal(pattern["String"])
    if not _PORTABLE_REGEX.fullmatch(pattern.get("Regex", "")):
        raise Unsupported(f"it replaces the pattern {pattern.get('Regex', '')!r:.80}")
    return pattern["Regex"].replace(r"\s", SPACE)


@functools.cache
def _character_map(kind: str) -> bytes:
    """Empty for a step that is not such a map."""
    if kind == "NFKC":
        return piece_models.built_in_map("nfkc")
    if kind == "Lowercase":
        return piece_models.compile_map(_changes(str.lower))
    if kind not in ("NFC", "NFD", "NFKD"):
        return b""
    normalize = functools.partial(unicodedata.normalize, kind)  # type: ignore[arg-type]
    changes = _changes(normalize)
    if kind == "NFC":
        for parts in _changes(functools.partial(unicodedata.normalize, "NFD")).values():
            for spelling in (parts, normalize(parts[:-1]) + parts[-1]):
                changes[spelling] = normalize(spelling)
    return piece_models.compile_map({old: new for old, new in changes.items() if old != new})


def _changes(change: Callable[[str], str]) -> dict[str, str]:
    return {old: new for old in map(chr, range(sys.maxunicode + 1)) if (new := change(old)) != old}
