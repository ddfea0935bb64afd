"""What a reader tells the user or must ask, and the settings of a checkpoint that the user has overruled."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from t5_export.errors import InputError


class Notes(list[str]):
    """A note says which right choice was made. What would change an answer stops the export instead."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        super().__init__()
        self._ignored = frozenset(ignored)
        self.overruled: tuple[str, ...] = ()  # Those of `ignored` that the checkpoint turned out to have.
        self._questions: dict[str, tuple[str, Any]] = {}

    def ask(self, what: str, key: str, usual: Any) -> Any:
        """For a setting that changes answers and that nothing gives. `asking` then stops the export.

        Returns `usual`, the published models' value, only so that reading can go on and find the others.
        """
        self._questions[key] = (what, usual)
        return usual

    @contextlib.contextmanager
    def asking(self, config_path: str) -> Iterator[None]:
        """Ends in one error for all that was asked. The path is a gin or JSON file's, there or not."""
        try:
            yield
        except InputError as error:
            if not self._questions:
                raise
            raise InputError(f"{error}\nBesides, {self._request(config_path)}") from error
        if self._questions:
            raise InputError(self._request(config_path))

    def _request(self, path: str) -> str:
        *others, last = dict.fromkeys(what for what, _ in self._questions.values())
        unknown = f"{', '.join(others)} or {last}" if others else last
        values = {key: usual for key, (_, usual) in self._questions.items()}
        if path.endswith(".gin"):
            how = f"as flags, or as bindings in {path}"
            lines = " \\\n".join(f'  --gin_param="{key} = {value!r}"' for key, value in values.items())
        else:
            how = f"at the start of {path}"
            lines = "\n".join(f'  "{key}": {json.dumps(value)},' for key, value in values.items())
        return (
            f"nothing says {unknown}, and a guess could give wrong answers.\n"
            f"Give the values of its training {how}. These are the published T5 models':\n{lines}"
        )

    def is_overruled(self, where: str, key: str) -> bool:
        """Whether the user chose to do without this setting, which `where` has."""
        if key in self._ignored and key not in self.overruled:
            self.overruled += (key,)
            self.append(f"As you asked, {key} in {where} is ignored.")
        return key in self._ignored

    def cannot_apply(self, where: str, keys: Iterable[str], why: str, otherwise: str = "") -> None:
        """Stops the export unless each of `keys` is overruled. `why` follows their names and a comma."""
        if left := [key for key in keys if not self.is_overruled(where, key)]:
            flags = " ".join(f"--ignore_setting={key}" for key in left)
            raise InputError(
                f"{where} sets {', '.join(left)}, {why}.\n"
                f"To export the model without that, pass {flags}. {otherwise}".rstrip()
            )
