"""The error of a request, and the words in which every runtime refuses a text."""

from collections.abc import Sequence


class OptionError(ValueError):
    """A request that cannot be answered. The message names the option."""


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
PREFIX_UNKNOWN = "target_prefix has characters that the model's vocabulary lacks, so it cannot be written"

CHOICES_ALIKE = "two choices are the same tokens to this model, so it cannot tell them apart: reword one"
CHOICE_UNKNOWN = (
    "a choice has characters that the model's vocabulary lacks, so it cannot be written: reword it"
)


def check_choices(texts: Sequence[str], ids: Sequence[Sequence[int]], has_unknown: Sequence[bool]) -> None:
    """Takes each choice's text, its ids as a target, and whether the unknown token is among them."""
    seen: dict[tuple[int, ...], str] = {}
    for text, own, is_unknown in zip(texts, map(tuple, ids), has_unknown, strict=True):
        if is_unknown:
            raise OptionError(f"{CHOICE_UNKNOWN} ({text[:40]!r})")
        if own in seen:
            raise OptionError(f"{CHOICES_ALIKE} ({seen[own][:40]!r} and {text[:40]!r})")
        seen[own] = text
