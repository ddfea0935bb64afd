"""A request's decoding parameters as our options, alike on every route, and our errors in its names.

The rules are `Policy.options`. Only what clients send by habit is mended here.
"""

import dataclasses
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from ..api.errors import OptionError
from ..api.limits import MAX_SEED
from ..api.options import ALIASES, READING_OPTIONS, Options, Policy
from ..decoding.options import FLAGS, OPTION_NAMES, TEXT_OPTIONS
from .errors import BadRequest, TooLarge
from .json_body import Fields
from .settings import MAX_BODY_BYTES

# Each maps a client's names to ours.
EVERY_OPTION = {name: name for name in (*OPTION_NAMES, "do_sample")} | ALIASES
# For the APIs that give one output for each row, and have their own ways to ask for more.
ONE_OUTPUT = {name: option for name, option in EVERY_OPTION.items() if option != "n_best"}
# How an input is read: all that bears on embedding, scoring and ranking.
READING = {name: name for name in READING_OPTIONS}


@dataclasses.dataclass(frozen=True)
class Decoding:
    given: Mapping[str, Any]  # By our names. Empty if the request leaves everything to the export.
    client_names: Mapping[str, str]  # What the client called each of them.
    options: Options  # With the export's defaults.

    @property
    def samples(self) -> bool:
        return self.options.temperature > 0

    @property
    def reading(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in READING}

    @property
    def text_size(self) -> int:
        texts = (getattr(self.options, name) for name in TEXT_OPTIONS if name in self.given)
        return sum(len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts)

    def with_known_seed(self) -> "Decoding":
        """For a client that will be told the seed."""
        if not self.samples or self.options.seed >= 0:
            return self
        return dataclasses.replace(
            self, options=dataclasses.replace(self.options, seed=secrets.randbelow(MAX_SEED + 1))
        )

    def seed_of(self, copy: int) -> int | None:
        """A prompt's copies take consecutive seeds, or they would be alike."""
        return (
            (self.options.seed + copy) % (MAX_SEED + 1) if self.samples and self.options.seed >= 0 else None
        )

    def for_copy(self, copy: int) -> Mapping[str, Any]:
        """The options of a row that is to have one output."""
        seed = self.seed_of(copy)
        if seed is None and self.options.n_best == 1:
            return self.given
        return {**self.given, "n_best": 1, "seed": seed}

    def refusal(self, error: ValueError) -> BadRequest:
        return _in_clients_words(error, self.client_names)


def read(
    fields: Fields,
    policy: Policy | None,
    names: Mapping[str, str] = ONE_OUTPUT,
    found: Collection[tuple[str, str, Any]] = (),
) -> Decoding:
    """Takes those of `names` from the fields.

    `found` are the options that the API has worked out itself, each as its own name, ours and the value.
    """
    # A stranger's model checks its own limits.
    rules = policy or Policy(beam_size_limit=MAX_SEED, n_best_limit=MAX_SEED, decode_length_limit=MAX_SEED)
    given: dict[str, Any] = {}
    client_names: dict[str, str] = {}
    taken = [(name, names[name], fields.required(name)) for name in fields.among(names)]
    for name, option, value in (*taken, *found):
        if isinstance(value, bool) and option not in (*FLAGS, "early_stopping"):
            raise BadRequest(f"{name} cannot be true or false", name)
        value = _as_meant(option, value, rules)
        if option in given and given[option] != value:
            raise BadRequest(f"{name} and {client_names[option]} set the same thing: give only one", name)
        given[option], client_names[option] = value, name
    try:
        return Decoding(given, client_names, rules.options(given))
    except OptionError as error:
        raise _in_clients_words(error, client_names) from None


def limit_repetition(rows: int, characters: int) -> None:
    """What all rows share costs as much as if each had sent it, and so counts against the same limit."""
    if rows > 1 and rows * characters > MAX_BODY_BYTES:
        raise TooLarge(f"{rows} rows that each take {characters} characters are too much: send fewer rows")


def _as_meant(option: str, value: Any, policy: Policy) -> Any:
    if not (type(value) is int or (type(value) is float and value.is_integer())):
        return value
    if (
        option == "max_decode_length"
    ):  # A bound such as 4096 means "do not cut it". The reply tells if we must.
        return min(value, policy.decode_length_limit)
    if option == "seed" and value != -1:  # Clients' seeds have 64 bits.
        return int(value) % (MAX_SEED + 1)
    return 0 if (option, value) == ("top_k", -1) else value


def _in_clients_words(error: ValueError, client_names: Mapping[str, str]) -> BadRequest:
    words = re.split(r"(\w+)", str(error))
    parameter = next((client_names[word] for word in words if word in client_names), None)
    return BadRequest("".join(client_names.get(word, word) for word in words), parameter)
