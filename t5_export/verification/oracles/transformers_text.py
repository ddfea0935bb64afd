"""What the transformers oracle asks of a tokenizer beyond ids."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5_export.verification.oracles import transformers_tokenizer


def asks_for_clean_up(tokenizer: Any, settings: Mapping[str, Any]) -> bool:
    """`settings` is tokenizer_config.json. Version 5, which alone writes a backend, spares a BPE's text."""
    key = "clean_up_tokenization_spaces"
    is_bpe = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    if (
        is_bpe
        and "backend" in settings
        and not settings.get(f"{key}_for_bpe_even_though_it_will_corrupt_output")
    ):
        return False
    return bool(settings.get(key, tokenizer.clean_up_tokenization_spaces))


def decoder(tokenizer: Any, cleans_up_spaces: bool = False) -> Callable[[Sequence[int]], str]:
    """transformers' text for some ids, less padding, unknown tokens and the tokens around every text."""
    silent = transformers_tokenizer.silent_ids(tokenizer)
    size, added = len(getattr(tokenizer, "target_encoder", tokenizer)), tokenizer.added_tokens_decoder

    def decode(ids: Sequence[int]) -> str:
        kept = [i for i in ids if i not in silent and i < size]
        if tokenizer.is_fast:
            text = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        elif type(tokenizer).__name__ == "ByT5Tokenizer":  # Its decode() puts spaces among the bytes.
            text = tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(kept))
        else:
            text = " ".join(filter(None, _slow_parts(tokenizer, kept, added)))
        return tokenizer.clean_up_tokenization(text) if cleans_up_spaces else text

    return decode


def _slow_parts(tokenizer: Any, ids: list[int], added: dict[int, Any]) -> list[str]:
    """decode() sets most added tokens apart with spaces. The export does so for the special ones too."""
    parts = []
    for is_added, run in itertools.groupby(ids, added.__contains__):
        if is_added:
            parts += [added[i].content for i in run]
        else:
            parts.append(tokenizer.decode(list(run), clean_up_tokenization_spaces=False))
    return parts


def disagreement(tokenizer: Any, load_other: Callable[[], Any], texts: Sequence[str]) -> tuple[str, str]:
    """A caveat and a quotation, if the slow and the fast tokenizer give other ids for any of `texts`."""
    try:
        other = load_other()
    # Its files are missing, or it cannot read them, so nobody has used it. transformers says so in many ways.
    except Exception:
        return "", ""
    if not other or other.is_fast == tokenizer.is_fast:
        return "", ""
    if other.is_fast and (erased := transformers_tokenizer.erased_token(other)):  # It would panic.
        return f"transformers' fast tokenizer fails on the added token {erased!r}.", ""
    if hasattr(type(other), "src_lang"):
        other.src_lang = tokenizer.src_lang
    differing = [
        text
        for text in texts
        if tokenizer(text, verbose=False)["input_ids"] != other(text, verbose=False)["input_ids"]
    ]
    if not differing:
        return "", ""
    return (
        f"transformers' slow and fast tokenizers disagree on {len(differing)} of the {len(texts)} texts. "
        f"The export follows the {'fast' if tokenizer.is_fast else 'slow'} one.",
        f"One of those is {min(differing, key=len)[:60]!r}.",
    )
