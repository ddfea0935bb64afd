"""What TGI does with a tokenizer apart from the model: showing a text's tokens, and keeping its last ones."""

import bisect
from collections.abc import Mapping
from typing import Any

from ..api.cancellation import cancellable, checkpoint
from ..instance_key import with_key
from ..service import Service
from ..text.tokenizer import bytes_read
from .errors import BadRequest

_LOOK_AHEAD = 64  # Characters that a token's text is looked for in, past the end of the one before.


def tokens_in(service: Service, text: str) -> list[dict[str, Any]]:
    """Each token's `start` and `stop` count characters. One that is not in the text has an empty span."""
    if (tokenizer := getattr(service, "tokenizer", None)) is None:
        raise BadRequest(
            "a SavedModel's tokenizer is inside its graph: ask its score signature for input_ids"
        )
    ids = tokenizer.encode_whole(text)
    spellings = {token: tokenizer.decode_source([token]).strip() for token in cancellable(set(ids))}
    found, end = [], 0
    for token in cancellable(ids):
        spelling = spellings[token]
        start = text.find(spelling, end, end + len(spelling) + _LOOK_AHEAD) if spelling else -1
        start, end = (end, end) if start < 0 else (start, start + len(spelling))
        found.append({"id": token, "text": spelling, "start": start, "stop": end})
    return found


def last_tokens(service: Service, text: str, count: int, reading: Mapping[str, Any]) -> str:
    """The longest end of the text that the model reads as at most `count` tokens, all told. It blocks."""
    if service.policy is None or "generate" not in service.signatures:
        raise BadRequest("truncate is not supported by this model, which counts no tokens", "truncate")
    takes, options = service.signatures["serving_default"].inputs, {**reading, "truncate": True}

    def fits(start: int) -> bool:
        checkpoint()
        inputs = with_key({"inputs": [text[start:]]}, takes)
        # Only the echo of the input, which does not run the model.
        [usage] = service.submit("serving_default", inputs, options=options, only=("inputs",)).result().usage
        return usage.input_tokens <= count and not usage.was_cut

    earliest = max(len(text) - bytes_read(count), 0)
    if fits(earliest):
        return text[earliest:]
    start = bisect.bisect_left(range(len(text)), True, earliest, key=fits)
    if start >= len(text):
        raise BadRequest(f"truncate={count} leaves no room for any of the text", "truncate")
    return text[start:]
