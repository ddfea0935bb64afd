"""What verification found, as data."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.passed else 'FAIL'}  {self.name}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Report:
    oracle: str  # What the export was compared with.
    checks: tuple[Check, ...]
    caveat: str = ""  # What that oracle cannot see.

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def failures(self) -> str:
        return "; ".join(f"{check.name}: {check.detail}" for check in self.checks if not check.passed)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Report":
        return cls(fields["oracle"], tuple(Check(**check) for check in fields["checks"]), fields["caveat"])

    def __str__(self) -> str:
        lines = [f"{'Verified' if self.passed else 'Verification failed'} against {self.oracle}:"]
        lines += [f"  {check}" for check in self.checks]
        return "\n".join([*lines, f"  {self.caveat}"] if self.caveat else lines)
