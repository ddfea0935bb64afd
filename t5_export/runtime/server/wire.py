"""Bodies and errors. Whatever a client sends, the outcome is a typed value or an `HttpError`."""

import contextlib
import json
import re
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from ..api.cancellation import cancellable, checkpoint
from ..api.limits import MAX_ROWS, TOO_MANY_ROWS

MAX_NESTING = 32
# The parser holds the GIL throughout. At these limits that takes about 0.2 s.
MAX_VALUES, MAX_CONTAINERS = 2_000_000, 200_000
BELONGS_IN_PARAMETERS = 'leave it out, or if it is a decoding option put it in "parameters"'

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{}:,"'))
_PLAIN_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}

Fields = dict[str, Any]  # A JSON object.
Texts = str | list[str]
_Body = TypeVar("_Body", bound=msgspec.Struct)


class HttpError(Exception):
    """Each protocol puts it in its own shape."""

    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter  # The field at fault, by the client's name for it.
        self.headers: dict[str, str] = {}


class BadRequest(HttpError, ValueError):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(400, message, parameter)


class TooLarge(BadRequest):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        HttpError.__init__(self, 413, message, parameter)


class NotFound(BadRequest):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        HttpError.__init__(self, 404, message, parameter)


@contextlib.contextmanager
def within(part: str) -> Iterator[None]:
    """Says in which part of the body an error is."""
    try:
        yield
    except BadRequest as error:
        raise type(error)(f"{part}: {error}", part) from None


def quoted(text: str) -> str:
    return repr(text[:60])


def load(body: bytes) -> Fields:
    """By Python's parser, since TensorFlow Serving's JSON has NaN and Infinity, which msgspec's refuses."""
    try:
        text = body.decode(json.detect_encoding(body))
        _check_size(text.encode("ascii", "replace"))
        fields = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            msgspec.json.encode(fields)
    except BadRequest:
        raise
    except UnicodeEncodeError:
        raise BadRequest("a text holds half of a surrogate pair: send whole characters") from None
    except ValueError as error:
        raise BadRequest(f"JSON parse error: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest("the request must be a JSON object")
    return present(fields)


def _check_size(body: bytes) -> None:
    """By the punctuation outside strings, before any object is made."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    if len(marks) < MAX_CONTAINERS and marks.count(b"[") + marks.count(b"{") <= MAX_NESTING:
        return
    codes = np.frombuffer(marks, np.uint8)
    codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    opens = (codes == ord("[")) | (codes == ord("{"))
    closes = (codes == ord("]")) | (codes == ord("}"))
    if np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise BadRequest(f"the JSON is nested deeper than the limit of {MAX_NESTING}")
    if np.count_nonzero(opens | (codes == ord(":"))) > MAX_CONTAINERS:
        raise TooLarge(f"the JSON has over {MAX_CONTAINERS} lists, objects and keys: send fewer rows")
    if np.count_nonzero(codes == ord(",")) >= MAX_VALUES:
        raise TooLarge(f"the JSON has over {MAX_VALUES} values: send fewer rows")


def present(fields: Mapping[str, Any]) -> Fields:
    """Clients send null for what their users left out."""
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Mapping[str, Any], names: Collection[str]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def joined(fields: Mapping[str, Any], more: Mapping[str, Any]) -> Fields:
    """For an API that takes the same fields in two places."""
    fields, more = present(fields), present(more)
    for name in fields.keys() & more.keys():
        if fields[name] != more[name]:
            raise BadRequest(f"{quoted(name)} is given twice: give it once", name[:60])
    return fields | more


def supported(fields: Mapping[str, Any], neutral_values: Mapping[str, tuple[Any, ...]]) -> Fields:
    """Less the parameters that cannot be honoured. Clients fill those in, so a neutral value passes."""
    for name, value in present(fields).items():
        # To Python 0 is False, but `logprobs: 0` asks for something and `logprobs: false` does not.
        if name in neutral_values and not any(
            value == x and isinstance(value, bool) == isinstance(x, bool) for x in neutral_values[name]
        ):
            raise BadRequest(f"{name} is not supported by this server: leave it out", name)
    return without(fields, neutral_values)


def typed(fields: Mapping[str, Any], kind: type[_Body], if_unknown: str = "leave it out") -> _Body:
    """The fields as that struct. A field's `Meta(description=...)` says in an error what it takes."""
    fields = present(fields)
    if unknown := next((name for name in fields if name not in kind.__struct_fields__), None):
        raise BadRequest(f"unknown parameter {quoted(unknown)}: {if_unknown}", unknown[:60])
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _reworded(str(error), kind) from None


def _reworded(message: str, kind: type[msgspec.Struct]) -> BadRequest:
    cause, _, path = message.rpartition(" - at `$.") if message.endswith("`") else ("", "", "")
    if not cause:  # Only a missing field has no path.
        name = message.split("`")[1]
        return BadRequest(f"{name} is missing", name)
    name = re.split(r"\W", path)[0]
    annotation = typing.get_type_hints(kind, include_extras=True)[name]
    wanted = annotation.__metadata__[-1].description if typing.get_origin(annotation) is Annotated else None
    cause = re.sub(
        r"\w+", lambda word: _PLAIN_WORDS.get(word[0], word[0]), cause[:120].replace(" | null", "")
    )
    cause = cause.replace("`", "").replace(" |", " or")
    detail = f"{path.rstrip('`')}: {cause[0].lower()}{cause[1:]}"
    return BadRequest(f"{name} must be {wanted} ({detail})" if wanted else detail, name)


def rows(texts: Texts, name: str) -> list[str]:
    """One text counts as a list of one."""
    if texts == []:
        raise BadRequest(f"{name} is empty", name)
    if isinstance(texts, list) and len(texts) > MAX_ROWS:
        raise TooLarge(TOO_MANY_ROWS, name)
    return texts if isinstance(texts, list) else [texts]


def dump(value: Any) -> bytes:
    """Give every long list as an array or an iterator: the encoder lets go of the GIL only at their items."""
    return json.dumps(value, default=_opened, ensure_ascii=False).encode()


class _Item:
    def __init__(self, value: Any) -> None:
        self.value = value


def _opened(value: Any) -> Any:
    checkpoint()
    if isinstance(value, _Item):
        return value.value
    if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
        return value.tolist()
    return [_Item(item) for item in cancellable(value)]
