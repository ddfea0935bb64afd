"""Reads a JSON request. Whatever the bytes, the outcome is a value of the wanted type or a BadRequest."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..api.cancellation import cancellable, checkpoint
from ..api.limits import MAX_ROWS, TOO_MANY_ROWS
from .errors import BadRequest, TooLarge

BELONGS_IN_PARAMETERS = 'leave it out, or if it is a decoding option put it in "parameters"'
MAX_NESTING = 32
# The parser holds the GIL throughout. At these limits that takes about 0.2 s.
MAX_VALUES, MAX_CONTAINERS = 2_000_000, 200_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}:,"'))

_JSON_TYPES = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list"}


def load(body: bytes) -> dict[str, Any]:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
    except ValueError as error:
        raise BadRequest(f"JSON parse error: {error}") from None
    _check_size(text.encode("ascii", "replace"))
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise BadRequest(f"JSON parse error: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest(f"the request must be a JSON object, not {type_name(fields)}")
    return fields


def _check_size(body: bytes) -> None:
    """By the punctuation outside strings, before any object is made."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= 2 * MAX_NESTING and marks.count(b"[") + marks.count(b"{") <= MAX_NESTING:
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


def dump(value: Any) -> bytes:
    """Give every long list as an array or an iterator: the encoder lets go of the GIL only at their rows."""
    return json.dumps(value, default=_opened, ensure_ascii=False).encode()


class _Row:
    def __init__(self, value: Any) -> None:
        self.value = value


def _opened(value: Any) -> Any:
    checkpoint()
    if isinstance(value, _Row):
        return value.value
    if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
        return value.tolist()
    return [_Row(item) for item in cancellable(value)]


def type_name(value: Any) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "an object")


def quoted(text: str) -> str:
    return repr(text[:60])


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRequest(f"{name} takes text, not {type_name(value)}", name)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRequest(f"{name} holds half of a surrogate pair", name) from None
    return value


class Fields:
    """An object's fields. Each is taken once, so that what is left over can be refused. Null means absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def __bool__(self) -> bool:
        return bool(self._left)

    def among(self, names: Collection[str]) -> list[str]:
        return [name for name in self._left if name in names]

    def peek(self, name: str) -> Any:
        """Leaves it to be taken."""
        return self._left.get(name)

    def is_flag(self, name: str) -> bool:
        return isinstance(self._left.get(name), bool)

    def absorb(self, inner: "Fields") -> None:
        for name in inner.among(self._left):
            raise BadRequest(f"{quoted(name)} is given twice", name[:60])
        self._left |= inner._left

    def required(self, name: str) -> Any:
        if name not in self._left:
            raise BadRequest(f"{name} is missing", name)
        return self._left.pop(name)

    def text(self, name: str) -> str | None:
        return checked_text(self._left.pop(name), name) if name in self else None

    def texts(self, name: str) -> list[str]:
        """One text counts as a list of one."""
        value = self._left.pop(name, [])
        items = value if isinstance(value, list) else [value]
        return [checked_text(item, name) for item in cancellable(items)]

    def rows(self, name: str) -> list[str]:
        """A text, or a list of them for the model."""
        value = self.required(name)
        items = value if isinstance(value, list) else [value]
        if not items:
            raise BadRequest(f"{name} is empty", name)
        if len(items) > MAX_ROWS:
            raise TooLarge(TOO_MANY_ROWS, name)
        return [checked_text(item, name) for item in items]

    def texts_by_name(self, name: str) -> dict[str, str]:
        pairs = (self._take(name, (dict,), "an object") or {}).items()
        return {checked_text(key, name): checked_text(value, name) for key, value in cancellable(pairs)}

    def flag(self, name: str) -> bool | None:
        return self._take(name, (bool,), "true or false")

    def whole_number(self, name: str) -> int | None:
        if isinstance(value := self._left.get(name), float) and value.is_integer():
            self._left[name] = int(value)
        return self._take(name, (int,), "a whole number")

    def count(self, name: str, limit: int) -> int | None:
        value = self.whole_number(name)
        if value is not None and not 1 <= value <= limit:
            raise BadRequest(f"{name} must be from 1 to {limit}", name)
        return value

    def object(self, name: str) -> "Fields":
        return Fields(self._take(name, (dict,), "an object") or {})

    def ignore(self, names: Collection[str]) -> None:
        for name in names:
            self._left.pop(name, None)

    def refuse_unsupported(self, neutral_values: Mapping[str, tuple[Any, ...]]) -> None:
        """Clients fill in parameters that their users never set, so a value that changes nothing passes."""
        for name, neutral in neutral_values.items():
            if name not in self:
                continue
            value = self._left.pop(name)
            # To Python 0 is False, but `logprobs: 0` asks for something and `logprobs: false` does not.
            if not any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in neutral):
                raise BadRequest(f"{name} is not supported by this server: leave it out", name)

    def refuse_the_rest(self, remedy: str = "leave it out") -> None:
        if self._left:
            name = next(iter(self._left))
            raise BadRequest(f"unknown parameter {quoted(name)}: {remedy}", name[:60])

    def _take(self, name: str, types: tuple[type, ...], wanted: str) -> Any:
        value = self._left.pop(name, None)
        if value is not None and type(value) not in types:
            found = value if type(value) is float else type_name(value)
            raise BadRequest(f"{name} must be {wanted}, not {found}", name)
        return value
