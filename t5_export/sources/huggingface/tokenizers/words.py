"""The `pre_tokenizer` of tokenizer.json, as rules that make a segment of each word."""

import string

from t5_export.runtime.text.vocabulary import BREAK, Rule
from t5_export.sources.huggingface.tokenizers import patterns
from t5_export.sources.huggingface.tokenizers.patterns import (
    SPACE,
    SPACES,
    TEXT_START,
    WORD_START,
    Json,
    Unsupported,
)


def rules(steps: list[Json]) -> list[Rule]:
    found: list[Rule] = []
    for step in steps:
        if step["type"] == "WhitespaceSplit":
            found.append((f"{SPACE}+", BREAK))
        elif step["type"] == "BertPreTokenizer":
            found += [(f"{SPACE}+", BREAK), _isolating(_punctuation())]
        elif step["type"] == "Punctuation" and step.get("behavior", "Isolated") == "Isolated":
            found.append(_isolating(_punctuation()))
        elif step["type"] == "Whitespace":
            found += [(f"{SPACE}+", BREAK), _isolating(f"[{patterns.word_members()}]+")]
        elif step["type"] == "Digits":
            digit = f"[{patterns.category_members('N')}]"
            found.append(_isolating(digit if step.get("individual_digits") else f"{digit}+"))
        elif step["type"] == "Split" and _ends_words(step):
            found.append((f"({patterns.literal(step['pattern']['String'])})", rf"\1{BREAK}"))
        elif step["type"] == "Metaspace":
            found += _metaspace(step)
        elif step["type"] == "ByteLevel" and step is steps[-1]:
            found += _gpt_2(step)
        else:
            raise Unsupported(f"it splits words with a {step['type']} step")
    return found


def _ends_words(split: Json) -> bool:
    """The one kind of Split that is read, which is Gemma's."""
    is_plain = bool(split.get("pattern", {}).get("String")) and not split.get("invert")
    return is_plain and split["behavior"] == "MergedWithPrevious"


def _isolating(pattern: str) -> Rule:
    return f"({TEXT_START}?{pattern})", rf"{BREAK}\1{BREAK}"


def _punctuation() -> str:
    """BERT counts ASCII's symbols as punctuation too."""
    return f"[{patterns.members(string.punctuation)}{patterns.category_members('P')}]"


def needs_text_start(steps: list[Json]) -> bool:
    return any(step["type"] == "Metaspace" and prefix_scheme(step) == "first" for step in steps)


def prefix_scheme(metaspace: Json) -> str:
    if metaspace["replacement"] != WORD_START:
        raise Unsupported(f"it marks words with {metaspace['replacement']!r}")
    return metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"


def _metaspace(step: Json) -> list[Rule]:
    found, scheme = [(" ", WORD_START)], prefix_scheme(step)
    if scheme == "always":
        found.append((f"(^|{BREAK})([^{WORD_START}{BREAK}])", rf"\1{WORD_START}\2"))
    elif scheme == "first":
        found += [(f"{TEXT_START}([^{WORD_START}{BREAK}])", rf"{WORD_START}\1"), (TEXT_START, "")]
    if step.get("split", True):
        found.append((WORD_START, BREAK + WORD_START))
    return found


def _gpt_2(step: Json) -> list[Rule]:
    found = [(f"(^|{BREAK})([^ {BREAK}])", r"\1 \2")] if step.get("add_prefix_space") else []
    if step.get("use_regex", True):
        letters, digits = patterns.category_members("L"), patterns.category_members("N")
        runs = f"[{letters}]+|[{digits}]+|[^{SPACES}{letters}{digits}{BREAK}]+"
        # GPT-2 looks ahead to leave a run's last space to the next word. RE2 cannot, so the run is cut first.
        found.append((f"({SPACE}[^{SPACES}{BREAK}])", rf"{BREAK}\1"))
        found.append((f"('(?:s|t|re|ve|m|ll|d)| ?(?:{runs})|{SPACE}+)", rf"\1{BREAK}"))
    return found
