"""Ends a text at a stop sequence, with the same result however the text is cut into pieces."""

from collections.abc import Sequence

from .errors import BadRequest
from .json_body import Fields

MAX_STOPS = 4  # In both TGI's and OpenAI's API.
MAX_STOP_LENGTH = 256


def stops_in(fields: Fields) -> tuple[str, ...]:
    stops = fields.texts("stop")
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise BadRequest(f"stop takes up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters", "stop")
    return tuple(stops)


class StopFilter:
    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._tail = ""  # The end of the text, as far as it may be the start of a stop sequence.
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """What may be shown now. Text that might yet turn out to be a dropped stop sequence is held back."""
        text, earlier = self._tail + piece, len(self._tail)
        # The first to be complete wins, as it would if the text came one character at a time.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.has_stopped = True
            return text[earlier:end] if self._keeps_stop else text[:start]
        starts = range(max(len(text) - MAX_STOP_LENGTH, 0), len(text))
        held_from = next((i for i in starts if any(x.startswith(text[i:]) for x in self._stops)), len(text))
        self._tail = text[held_from:]
        return piece if self._keeps_stop else text[:held_from]


def until_stop(text: str, stops: Sequence[str], keeps_stop: bool) -> tuple[str, bool]:
    """Of a whole text: what is left of it, and whether it held a stop sequence."""
    whole = StopFilter(stops, keeps_stop)
    shown = whole.feed(text)
    return (shown, True) if whole.has_stopped else (text, False)
