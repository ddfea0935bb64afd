"""What a user can adjust about verification."""

import dataclasses
import math

from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement

ORACLES = ("auto", "numpy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class QualityGate:
    """How far a quantized export may stray from the float model and still be published."""

    min_top_token_agreement: float = 0.9
    max_divergence: float = 0.3  # The mean gap between the two log-probabilities of a token.
    min_identical_outputs: float = 0.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            highest = math.inf if name == "max_divergence" else 1
            if not isinstance(value, int | float) or not 0 <= value <= highest:
                raise InputError(
                    f"QualityGate.{name} cannot be {value!r}.\n"
                    "Shares go from 0 to 1, and the divergence from 0 up."
                )


@dataclasses.dataclass(frozen=True)
class VerificationSettings:
    inputs: tuple[str, ...] = ()  # The user's own, asked beside the built-in ones.
    gate: QualityGate | None = None  # For a quantized artifact.
    has_rank: bool = True  # Exports of format 1 lack that signature.
    placement: Placement = Placement()
    oracle: str = "auto"  # One of ORACLES.
