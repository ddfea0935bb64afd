"""The ids that mean something other than text. They travel with the vocabulary, and default to T5's."""

import dataclasses

from ..api.languages import Direction


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    pad: int = 0
    unknown: int = 2
    end: int = 1  # Most tokenizers end every text with it.
    start: int = 0  # The decoder's first input, which may be an end token too.
    stops: tuple[int, ...] = (1,)  # Writing any of these ends an output.
    forced_first: int | None = None
    forced_last: tuple[int, ...] = ()  # At the length limit, only these may be written.
    # Sequences that no output may hold.
    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()  # At the first step that is not forced.
    renormalizes: bool = False  # Whether a beam search shares out the probability of what is banned.

    def in_direction(self, direction: Direction) -> "SpecialTokens":
        """Those of a row with these languages."""
        if direction.start is not None:
            return dataclasses.replace(self, start=direction.start)
        if direction.forced_first is not None:
            return dataclasses.replace(self, forced_first=direction.forced_first)
        return self

    @property
    def has_rules(self) -> bool:
        """Whether any token is forced or banned."""
        return self.forced_first is not None or bool(self.forced_last or self.banned or self.banned_first)
