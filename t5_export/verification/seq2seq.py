"""Verifies a text export: runs the oracle and the reloaded artifact, each in a worker of its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from t5_export.artifacts import layout
from t5_export.artifacts.manifest import Engine
from t5_export.errors import ExportError, InputError
from t5_export.models.text import TextModel
from t5_export.system import isolation, resources
from t5_export.verification import artifact, on_device, shortlist
from t5_export.verification.artifact import Broken, Call, Place
from t5_export.verification.exams import EstimatorExam, Exam, NativeExam
from t5_export.verification.oracles.question import Answers
from t5_export.verification.report import Check, Report, of_failed_loading
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier

_EXAMS: dict[Engine, type[Exam]] = {Engine.NATIVE: NativeExam, Engine.ESTIMATOR: EstimatorExam}
_OF_GRAPHS = "onnxruntime"
_ONLY_GRAPHS = "The compiled back end is not built here, so only onnxruntime was checked."


class _Consultation:
    """An oracle at work on an exam's question."""

    def __init__(self, exam: Exam, worker: isolation.Worker) -> None:
        self.exam, self._worker = exam, worker
        self._answers: Answers | None = None
        worker.send(exam.oracle.consult, exam.model, exam.question)

    def answers(self) -> Answers:
        """Waits for them, and then gives the oracle's memory back."""
        if self._answers is None:
            with contextlib.closing(self._worker):
                try:
                    self._answers = self._worker.receive()
                except (ExportError, RuntimeError) as error:
                    if isinstance(error, InputError) or not self.exam.oracle.library:
                        raise
                    lines = str(error).strip().splitlines()  # Its worker died.
                    raise self.exam.oracle.failure(f"{lines[0]} {lines[-1]:.400}") from error
        return self._answers


class TextVerifier(Verifier):
    def __init__(
        self, model: TextModel, settings: VerificationSettings, head_start: isolation.Worker | None
    ) -> None:
        super().__init__(head_start)
        self._model, self._settings = model, settings
        self._consultations: dict[Engine, _Consultation] = {}

    def prepare(self, engine: Engine, loader: str, memory_taken: int) -> None:
        if engine not in self._consultations:
            exam = _EXAMS[engine](self._model, self._settings)
            if memory_taken + exam.oracle.memory > resources.available_memory():
                return  # Then the writer, the oracle and the artifact take turns.
            self._consultations[engine] = _Consultation(exam, self._start())
            memory_taken += exam.oracle.memory
        super().prepare(engine, loader, memory_taken)

    def verify(self, directory: str, engine: Engine) -> Report:
        place = Place(directory, device=self._settings.device, dtype=self._settings.dtype)
        if place.device != "cpu":
            artifact.load(place)  # A missing GPU is no finding about the export.
        if engine not in self._consultations:
            exam = _EXAMS[engine](self._model, self._settings)
            self._consultations[engine] = _Consultation(exam, self._start())
            self._consultations[engine].answers()
        consultation = self._consultations[engine]
        with self._caller(place) as call:
            try:
                checks, caveat = self._checks(consultation, place, call)
            except Broken as error:
                checks, caveat = [of_failed_loading(error)], ""
        answers = consultation.answers()
        oracle = (
            answers.oracle
            if place.device == "cpu"
            else f"{answers.oracle}, {on_device.describe(self._settings)}"
        )
        weakness = consultation.exam.weakness
        caveat = " ".join(filter(None, (answers.caveat, weakness, caveat)))
        return Report(
            oracle, tuple(checks), caveat, answers.quotation, answers.is_independent and not weakness
        )

    @contextlib.contextmanager
    def _caller(self, place: Place) -> Iterator[Call]:
        if place.device != "cpu":
            try:
                yield on_device.here
            finally:
                artifact.unload()
            return
        with contextlib.closing(self._unused_worker()) as worker:

            def call(function: Callable[..., Any], *arguments: Any) -> Any:
                worker.send(function, *arguments)
                return worker.receive()

            yield call

    def _checks(self, consultation: _Consultation, place: Place, call: Call) -> tuple[list[Check], str]:
        exam = consultation.exam
        usual = exam.artifact(place, call)
        if (
            layout.is_saved_model(place.directory)
            or place.device != "cpu"
            or not isinstance(exam, NativeExam)
        ):
            return exam.checks(usual, consultation.answers), ""
        # The public graphs go first, while the oracle is still at work.
        graphs = exam.artifact(Place(place.directory, backend=_OF_GRAPHS), call)
        replies = exam.replies(graphs, is_brief=True)
        checks = exam.checks(usual, consultation.answers)
        if usual.backend() == _OF_GRAPHS:
            return checks, _ONLY_GRAPHS
        if self._settings.gate and all(x.passed for x in checks):
            checks += call(
                shortlist.checks, place.directory, [x.input_ids for x in consultation.answers().rows]
            )
        of_graphs = exam.of_replies(replies, consultation.answers().rows)
        if all(x.passed for x in checks) and not all(x.passed for x in of_graphs):
            # A sample's averages can be unlucky.
            of_graphs = exam.of_replies(exam.replies(graphs), consultation.answers().rows)
        return checks + [dataclasses.replace(x, name=f"{x.name}, on {_OF_GRAPHS}") for x in of_graphs], ""
