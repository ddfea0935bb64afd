"""Verifies one of an export's adapters, as the base is verified, in the export that is already loaded."""

import dataclasses

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.verification import comparison, oracle_choice
from t5_export.verification.artifact import Artifact
from t5_export.verification.checks import AdapterChecks
from t5_export.verification.oracles.question import Answers, Question
from t5_export.verification.report import Check
from t5_export.verification.settings import VerificationSettings

# Times the gap that rounding leaves. Any nearer to its base, an adapter cannot be told from it.
_LEAST_EFFECT = 2
_SHOWN = ("log-probabilities", "top-token agreement", "divergence")


class AdapterJob:
    """It is pickled for the oracle's worker, and keeps no checks, since each holds a tokenizer."""

    def __init__(self, model: Seq2SeqModel, settings: VerificationSettings) -> None:
        self._model, self._settings = model, settings
        self._oracle = oracle_choice.choose(model, settings.oracle)

    def consult(self, is_brief: bool) -> Answers:
        return self._oracle.consult(
            self._model, AdapterChecks(self._model, self._settings, is_brief).question
        )

    def checks(
        self, name: str, artifact: Artifact, answers: Answers, is_brief: bool, rounding: float | None
    ) -> list[Check]:
        """One line if it passes, or else its failures. `rounding` is a quantized base's `mean_gap`."""
        own = AdapterChecks(self._model, self._settings, is_brief)
        adapted = artifact.with_adapter(name, self._model.policy.defaults)
        found = own.run(adapted, lambda: answers)
        if rounding is not None and all(check.passed for check in found):
            # The gate is wide enough to take the base's answers for those of a mild adapter.
            gap, bases = (mean_gap(x, own.question, answers) for x in (adapted, adapted.with_adapter("")))
            detail = f"a mean gap of {gap:.3f}, where the base has {bases:.3f}"
            found.append(
                Check("effect", gap < bases or bases <= _LEAST_EFFECT * rounding, detail, is_of_gate=True)
            )
        if failures := [check for check in found if not check.passed]:
            return [dataclasses.replace(check, name=f"adapter {name}, {check.name}") for check in failures]
        figures = [check.finding for check in found if check.name in _SHOWN]
        return [Check(f"adapter {name}", True, "; ".join([f"{len(found)} checks pass", *figures]))]


def mean_gap(artifact: Artifact, question: Question, answers: Answers) -> float:
    """From the oracle's log-probabilities, or from an encoder's vectors."""
    prompts, rows = question.prompts, answers.rows
    if rows[0].target_ids:
        forced = artifact.score(prompts, [prompt.target for prompt in prompts])
        pairs = [(x.target_log_probs, y.outputs[0].log_probs) for x, y in zip(rows, forced, strict=True)]
    else:
        pairs = [(x.embedding, y.vector) for x, y in zip(rows, artifact.embed(prompts), strict=True)]  # type: ignore[misc]
    return float(np.mean([gap for pair in pairs for gap in comparison.gaps(*pair)]))
