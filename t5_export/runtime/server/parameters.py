"""A request's decoding parameters as our options, alike on every route, and our errors in its names.

The table of options has the rules. Only what clients send by habit is mended here.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ..api.calls import Kind
from ..api.errors import OptionError, RowError, UnknownAdapter
from ..api.limits import MAX_SEED
from ..api.model import Model
from ..api.options import ALIASES, READING_OPTIONS, REQUEST_TABLE, Options
from . import wire
from .settings import MAX_BODY_BYTES
from .wire import BadRequest, Fields, NotFound, TooLarge

# Each maps a client's names to ours.
EVERY_OPTION = {name: name for name in REQUEST_TABLE} | ALIASES
# For the APIs that give one output for each row, and have their own ways to ask for more.
ONE_OUTPUT = {name: option for name, option in EVERY_OPTION.items() if option != "n_best"}
# How an input is read: all that bears on embedding, scoring and ranking.
READING = {name: name for name in READING_OPTIONS}

# An option that an API has worked out itself: the client's name, ours and the value.
Derived = tuple[str, str, Any]


class Chosen(NamedTuple):
    options: Options  # With the export's defaults.
    given: Mapping[str, Any]  # By our names.
    client_names: Mapping[str, str]  # What the client called each of them.

    @property
    def text_size(self) -> int:
        texts = (getattr(self.options, name) for name in self.given if REQUEST_TABLE[name].is_text)
        return sum(len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts)


def read(
    fields: Fields,
    model: Model,
    kind: Kind = Kind.GENERATE,
    names: Mapping[str, str] = ONE_OUTPUT,
    derived: Iterable[Derived] = (),
) -> Chosen:
    """Looks only at the fields that `names` has."""
    given: dict[str, Any] = {}
    client_names: dict[str, str] = {}
    named = [(name, names[name], value) for name, value in fields.items() if name in names]
    for name, option, value in (*named, *derived):
        if value is None:
            continue
        if isinstance(value, bool) and not REQUEST_TABLE[option].is_flag and option != "early_stopping":
            raise BadRequest(f"{name} cannot be true or false", name)
        value = _as_meant(option, value, model)
        if option in given and given[option] != value:
            raise BadRequest(f"{name} and {client_names[option]} set the same thing: give only one", name)
        given[option], client_names[option] = value, name
    if kind is Kind.GENERATE and kind not in model.kinds:
        raise BadRequest("this model does not turn text into text: use /v1/embeddings or /predict")
    try:
        return Chosen(model.options(given, kind), given, client_names)
    except OptionError as error:
        raise in_clients_words(error, client_names) from None


def _as_meant(option: str, value: Any, model: Model) -> Any:
    if not (type(value) is int or (type(value) is float and value.is_integer())):
        return value
    if option == "max_decode_length":  # A bound such as 4096 means "do not cut it".
        return min(value, model.policy.decode_length_limit)
    if option == "seed" and value != -1:  # Clients' seeds have 64 bits.
        return int(value) % (MAX_SEED + 1)
    return 0 if (option, value) == ("top_k", -1) else value


def in_clients_words(
    error: ValueError, client_names: Mapping[str, str], rows: int = 1, copies: int = 1
) -> BadRequest:
    """Each of the client's inputs has `copies` of the call's rows."""
    if isinstance(error, BadRequest):
        return error
    if isinstance(error, UnknownAdapter):
        return NotFound(str(error), client_names.get("adapter"))
    opening = ""
    if isinstance(error, RowError) and rows > copies:
        opening = f"the input at index {error.row // copies}: "
    words = re.split(r"(\w+)", str(error))
    parameter = next((client_names[word] for word in words if word in client_names), None)
    return BadRequest(opening + "".join(client_names.get(word, word) for word in words), parameter)


def limit_repetition(rows: int, characters: int) -> None:
    """What all rows share costs as much as if each had sent it, and so counts against the same limit."""
    if rows > 1 and rows * characters > MAX_BODY_BYTES:
        raise TooLarge(f"{rows} rows that each take {characters} characters are too much: send fewer rows")


class _NamedSchema(Struct):
    schema: Any
    name: Any = None
    description: Any = None
    strict: Any = None


class _Rule(Struct):
    type: Annotated[
        Literal["regex", "json", "json_object", "json_schema", "text"],
        Meta(description="regex, json, json_object, json_schema or text"),
    ]
    value: Any = None
    json_schema: Fields | None = None


def rule(name: str, fields: Fields | None) -> list[Derived]:
    """TGI's `grammar` or OpenAI's `response_format`, which clients mix, as `regex` or `json_schema`."""
    if fields is None:
        return []
    with wire.within(name):
        given = wire.typed(fields, _Rule)
        value = given.value
        if given.json_schema is not None and (given.type != "json_schema" or value is not None):
            raise BadRequest("json_schema goes with the type json_schema, in place of value")
        if given.type == "text" and value is None:
            return []
        if given.type == "json_schema":
            named = value if isinstance(value, dict) else given.json_schema or {}
            value = wire.typed(named, _NamedSchema).schema
        elif given.type == "json_object" and value is None:
            value = {"type": "object"}
        if given.type == "text" or value in (None, ""):  # To the model an empty one is no rule at all.
            raise BadRequest(f"the type {given.type} takes {'no' if given.type == 'text' else 'a'} value")
    return [(name, "regex" if given.type == "regex" else "json_schema", value)]
