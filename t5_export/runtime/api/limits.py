"""The limits of every call, and the words in which every model refuses a text."""

import itertools
from collections.abc import Sequence

from .errors import OptionError

MAX_SEED = 2**31 - 1
MAX_TEXT_BYTES = 2**20  # Longer text is never tokenized whole. No max_input_length comes near it.
MAX_LENGTH = 65_536  # Tokens, in or out.
MAX_BANNED_WORDS = 1000
MAX_TOP_TOKENS = 20
MAX_ROWS = 10_000
TOO_MANY_ROWS = f"a request may have at most {MAX_ROWS} rows: send several"
MAX_CHOICES = 1000
BAD_CHOICES = f"choices must be 1 to {MAX_CHOICES} texts with tabs between them, none of them empty"
# Of a reply in columns, whose rows are all as long as its longest. `generate`'s is never reached by the
# 1,000 rows of a batch in TensorFlow Serving, with 32 outputs of 1,024 tokens in one of them.
MAX_PADDING, MAX_GENERATED_PADDING = 2**21, 2**25
TOO_MUCH_PADDING = "the reply would hold over {limit} ids of padding: send the long rows apart"

# A graph fills in {length} as it runs, so each has that field once.
_REMEDIES = (
    "split it into shorter texts, set truncate to have it cut, "
    "or export with a larger max_input_length if the model allows one"
)
INPUT_TOO_LONG = "the input has {length} tokens, and this export reads at most {limit}: " + _REMEDIES
INPUT_TOO_LARGE = (
    "the input has {length} bytes, and this export reads at most {limit} tokens in {bytes} bytes: "
    + _REMEDIES
)
# Only for a model that translates. Through `translate`, a summarizer would invent text for each sentence.
USE_TRANSLATE = "; translate splits a document by itself"
USE_SUMMARIZE = "; summarize reads a text of any length"
_TARGET_REMEDIES = "shorten it, or export with a larger decode_length_limit if the model allows one"
TARGET_TOO_LONG = (
    "the target has {length} tokens, and this export scores at most {limit}: " + _TARGET_REMEDIES
)
TARGET_TOO_LARGE = (
    "the target has {length} bytes, and this export scores at most {limit} tokens in {bytes} bytes: "
    + _TARGET_REMEDIES
)
PREFIX_TOO_LONG = (
    "the output must start with {length} tokens, which leave no room within max_decode_length: "
    "shorten target_prefix, or raise max_decode_length"
)
INPUT_MASKED = (
    "the input has characters that the model's vocabulary lacks, which its training took for padding: "
    "remove or replace them"
)
PREFIX_UNKNOWN = "target_prefix has characters that the model's vocabulary lacks, so it cannot be written"
SHORT_OF_RULE = (
    "the output was still short of its rule after {length} tokens: "
    "raise max_decode_length, or narrow the rule"
)

CHOICES_ALIKE = "two choices are the same tokens to this model, so it cannot tell them apart: reword one"
CHOICE_BEGINS_ANOTHER = (
    "one choice is the start of another, which could never win, since this model's tokenizer adds no end "
    "token: end every choice alike, as with a full stop"
)
CHOICE_UNKNOWN = (
    "a choice has characters that the model's vocabulary lacks, so it cannot be written: reword it"
)


def check_choices(
    texts: Sequence[str], ids: Sequence[Sequence[int]], has_unknown: Sequence[bool], are_ended: bool
) -> None:
    """Takes each choice's text, its ids as a target, and whether the unknown token is among them."""
    seen: dict[tuple[int, ...], str] = {}
    for text, own, is_unknown in zip(texts, map(tuple, ids), has_unknown, strict=True):
        if is_unknown:
            raise OptionError(f"{CHOICE_UNKNOWN} ({text[:40]!r})")
        if own in seen:
            raise OptionError(f"{CHOICES_ALIKE} ({seen[own][:40]!r} and {text[:40]!r})")
        seen[own] = text
    for short, long in () if are_ended else itertools.pairwise(sorted(seen)):
        if long[: len(short)] == short:
            raise OptionError(f"{CHOICE_BEGINS_ANOTHER} ({seen[short][:40]!r} and {seen[long][:40]!r})")
