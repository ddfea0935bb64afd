"""What verification found, as data.

A `detail` or a `caveat` is published, so it holds only counts and figures. Whatever may quote an input or an
output goes in a `quotation`, which is printed and never stored.
"""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    quotation: str = ""
    is_figure: bool = False  # Nothing was required of it, so it is not shown as passed.
    is_of_gate: bool = False  # It measures what rounding lost.

    @property
    def finding(self) -> str:
        return f"{self.name}: {'; '.join(filter(None, (self.detail, self.quotation)))}"

    def __str__(self) -> str:
        return f"{'FAIL' if not self.passed else '' if self.is_figure else 'ok':4}  {self.finding}"


@dataclasses.dataclass(frozen=True)
class Report:
    oracle: str  # What the export was compared with.
    checks: tuple[Check, ...]
    caveat: str = ""  # What that oracle cannot see.
    quotation: str = ""
    # Whether the answers were held to ones that owe nothing to this package. Only that is called "Verified".
    is_independent: bool = True

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if not check.passed)

    @property
    def is_loss(self) -> bool:
        """Whether it failed by the quality gate alone."""
        return all(check.is_of_gate for check in self.failures)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for part in (fields, *fields["checks"]):
            del part["quotation"]
            part.pop("is_of_gate", None)  # It only chooses the advice on a failure.
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Report":
        checks = tuple(Check(**check) for check in fields["checks"])
        is_independent = fields.get("is_independent", "NumPy" not in fields["oracle"])
        return cls(fields["oracle"], checks, fields["caveat"], is_independent=is_independent)

    def __str__(self) -> str:
        verdict = "Verified" if self.is_independent else "Checked only"
        lines = [f"{verdict if self.passed else 'Verification failed'} against {self.oracle}:"]
        lines += [f"  {line}" for line in (*self.checks, self.caveat, self.quotation) if line]
        return "\n".join(lines)


def of_failed_loading(error: Exception) -> Check:
    return Check("loading", False, "it does not answer", str(error).splitlines()[0])
