"""Text files that an export writes and the user may edit."""

import dataclasses
import hashlib

from t5_export.system import files

_STAMP = "# Written by t5_export ({}). Later exports keep any edits made here.\n"


@dataclasses.dataclass(frozen=True)
class Generated:
    """Its first line records what we wrote."""

    path: str
    body: str

    @property
    def text(self) -> str:
        return _stamp(self.body) + self.body

    def state(self) -> str:
        """One of: absent; current (edited or not); outdated; and conflicting, if it is edited as well."""
        if not files.exists(self.path):
            return "absent"
        stamp, _, body = files.read_text(self.path).partition("\n")
        if f"{stamp}\n" == _stamp(self.body):
            return "current"
        return "outdated" if f"{stamp}\n" == _stamp(body) else "conflicting"


def _stamp(body: str) -> str:
    return _STAMP.format(hashlib.sha256(body.encode()).hexdigest()[:12])
