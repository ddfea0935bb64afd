"""Verifies a text export: runs the oracle and the reloaded artifact, each in a worker of its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from t5_export.artifacts.manifest import Engine
from t5_export.errors import ExportError, InputError
from t5_export.models.text import Seq2SeqModel, TextModel, require_seq2seq
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.description import Description
from t5_export.runtime.text.tokenizer import Vocabulary
from t5_export.system import isolation, progress, resources
from t5_export.verification import oracle_choice, shortlist
from t5_export.verification.adapters import AdapterJob, mean_gap
from t5_export.verification.artifact import Artifact, Broken, Run, unload
from t5_export.verification.checks import EstimatorChecks, NativeChecks
from t5_export.verification.oracles.question import Answer, Answers
from t5_export.verification.report import Check, Report, of_failed_loading
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier

_OF_GRAPHS, _OF_ADAPTERS = "onnxruntime", "compiled"
_ONLY_GRAPHS = "The compiled back end is not built here, so only onnxruntime was checked."
_SAMPLE_STRIDE = 3  # A gate has many prompts for the sake of its averages.


class _OracleJob:
    """An oracle's work on the question of one engine's checks."""

    def __init__(self, model: TextModel, engine: Engine, settings: VerificationSettings) -> None:
        self.checks: EstimatorChecks | NativeChecks
        if engine is Engine.ESTIMATOR:
            self.checks = EstimatorChecks(model.policy, model.vocabulary, settings)
            self.oracle = oracle_choice.mesh(model)
        else:
            model = require_seq2seq(model)
            self.checks = NativeChecks(model.policy, model.vocabulary, model.architecture, settings, model)
            self.oracle = oracle_choice.choose(model, settings.oracle)
        self._model, self.adapters = model, dict[str, AdapterJob]()
        if isinstance(model, Seq2SeqModel):
            self._model = model.base
            self.adapters = {name: AdapterJob(x.model, settings) for name, x in model.adapters.items()}
        self.received: dict[str, Answers] = {}  # The base has the empty name.

    def start(self, worker: isolation.Worker) -> "_OracleJob":
        self._worker = worker
        worker.send(self.oracle.consult, self._model, self.checks.question)
        for adapter in self.adapters.values():
            worker.send(adapter.consult, True)
        return self

    def answers(self, adapter: str = "") -> Answers:
        """Waits for them. After the last, the oracle's memory is given back."""
        names = ["", *self.adapters]
        while adapter not in self.received:
            name = names[len(self.received)]
            try:
                self.received[name] = self._received()
            except InputError as error:
                raise InputError(f"for the adapter {name}, {error}") if name else error from None
            finally:
                if name == names[-1] or name not in self.received:
                    self._worker.close()
        return self.received[adapter]

    def _received(self) -> Answers:
        try:
            return self._worker.receive()
        except (ExportError, RuntimeError) as error:
            if isinstance(error, InputError) or not self.oracle.library:
                raise
            lines = str(error).strip().splitlines()  # Its worker died.
            raise self.oracle.failure(f"{lines[0]} {lines[-1]:.400}") from error


class TextVerifier(Verifier):
    def __init__(
        self, model: TextModel, settings: VerificationSettings, head_start: isolation.Worker | None
    ) -> None:
        super().__init__(head_start)
        self._model, self._settings = model, settings
        self._jobs: dict[Engine, _OracleJob] = {}

    def prepare(self, engine: Engine, loader: str, memory_taken: int) -> None:
        if engine not in self._jobs:
            job = _OracleJob(self._model, engine, self._settings)
            if memory_taken + job.oracle.memory > resources.available_memory():
                return  # Then the writer, the oracle and the artifact take turns.
            self._jobs[engine] = job.start(self._start())
            memory_taken += job.oracle.memory
        super().prepare(engine, loader, memory_taken)

    def verify(self, directory: str, engine: Engine) -> Report:
        placement = self._settings.placement
        if engine not in self._jobs:
            self._jobs[engine] = _OracleJob(self._model, engine, self._settings).start(self._start())
            if placement.device == "cpu":
                self._jobs[engine].answers(["", *self._jobs[engine].adapters][-1])
        job = self._jobs[engine]
        with self._in_worker() if placement.device == "cpu" else _here() as run:
            try:
                artifact = Artifact(directory, placement, self._model.policy, run)
                placement = dataclasses.replace(placement, dtype=artifact.dtype)
                checks, caveat, is_weak = self._checks(job, artifact, directory)
            except Broken as error:
                checks, caveat, is_weak = [of_failed_loading(error)], "", False
        answers, every = job.answers(), job.received.values()
        oracle = " and ".join(dict.fromkeys(x.oracle for x in every)) + _running_on(placement)
        caveat = " ".join(filter(None, dict.fromkeys([*(x.caveat for x in every), caveat])))
        is_independent = all(x.is_independent for x in every) and not is_weak
        return Report(oracle, tuple(checks), caveat, answers.quotation, is_independent)

    @contextlib.contextmanager
    def _in_worker(self) -> Iterator[Run]:
        with contextlib.closing(self._unused_worker()) as worker:

            def run(function: Callable[..., Any], *arguments: Any) -> Any:
                worker.send(function, *arguments)
                return worker.receive()

            yield run

    def _checks(self, job: _OracleJob, artifact: Artifact, directory: str) -> tuple[list[Check], str, bool]:
        """With a caveat, and whether that is less than being verified."""
        policy, gate, run = self._model.policy, self._settings.gate, artifact.run
        checks = job.checks.run(artifact, job.answers)
        if job.adapters and artifact.backend != _OF_ADAPTERS:
            raise InputError(
                f"adapters cannot be verified on the {artifact.backend} back end.\n"
                "They need the compiled one, which runs on the CPU and needs a C compiler or the wheel."
            )
        if artifact.backend == "tensorflow" or self._settings.placement.device != "cpu":
            return checks, *job.checks.caveat(artifact)
        if artifact.backend == _OF_GRAPHS:
            return checks, _ONLY_GRAPHS, False
        assert isinstance(job.checks, NativeChecks)
        if job.adapters and all(x.passed for x in checks):
            checks += self._of_adapters(job, artifact)
        if gate and all(x.passed for x in checks):
            checks += run(shortlist.checks, directory, [x.input_ids for x in job.answers().rows])
        graphs = Artifact(directory, Placement(backend=_OF_GRAPHS), policy, run)
        of_graphs = job.checks.of_backend(graphs, job.answers, _SAMPLE_STRIDE if gate else 1)
        if gate and all(x.passed for x in checks) and not all(x.passed for x in of_graphs):
            of_graphs = job.checks.of_backend(graphs, job.answers)  # A sample's averages can be unlucky.
        return (
            checks + [dataclasses.replace(x, name=f"{x.name}, on {_OF_GRAPHS}") for x in of_graphs],
            "",
            False,
        )

    def _of_adapters(self, job: _OracleJob, artifact: Artifact) -> list[Check]:
        rounding = mean_gap(artifact, job.checks.question, job.answers()) if self._settings.gate else None
        found = {
            name: adapter.checks(name, artifact, job.answers(name), True, rounding)
            for name, adapter in progress.track(job.adapters.items(), "adapters")
        }
        # Among many adapters, some brief question's averages will be unlucky.
        if doubtful := [name for name, checks in found.items() if all(x.is_of_gate for x in checks)]:
            with contextlib.closing(self._start()) as worker:
                for name in doubtful:
                    worker.send(job.adapters[name].consult, False)
                    found[name] = job.adapters[name].checks(name, artifact, worker.receive(), False, rounding)
                    if not found[name][0].passed:
                        break
        return [check for checks in found.values() for check in checks]


def against_cpu(directory: str, settings: VerificationSettings) -> Report:
    """For an export on a GPU whose checkpoint is not at hand: the same export on the CPU is the oracle."""
    description = Description.load(directory)
    policy, architecture, placement = description.policy, description.architecture, settings.placement
    native = NativeChecks(policy, Vocabulary.load(directory), architecture, settings)
    with _here() as run:
        try:
            answers = _answers_of(
                Artifact(directory, Placement(), policy, run), native, architecture.decoder_layers > 0
            )
            artifact = Artifact(directory, placement, policy, run)
            placement = dataclasses.replace(placement, dtype=artifact.dtype)
            checks = native.of_backend(artifact, lambda: answers)
        except Broken as error:
            checks = [of_failed_loading(error)]
    return Report(f"its answers on the CPU{_running_on(placement)}", tuple(checks), is_independent=False)


def _answers_of(artifact: Artifact, checks: NativeChecks, has_decoder: bool) -> Answers:
    prompts = checks.question.prompts
    rows = [Answer(list(x.input_ids), x.vector) for x in artifact.embed(prompts)]
    forced = artifact.score(prompts, [prompt.target for prompt in prompts]) if has_decoder else []
    for row, result in zip(rows, forced, strict=False):
        row.target_ids.extend(result.outputs[0].ids)
        row.target_log_probs.extend(result.outputs[0].log_probs)
        row.target_top_ids.extend(result.outputs[0].top_ids)
    for place, trace in enumerate(artifact.generate(prompts, checks.greedy, True) if checks.writes else ()):
        output = trace.output
        steps = zip(output.ids, output.log_probs, trace.top, strict=True)
        rows[place] = dataclasses.replace(
            rows[place],
            greedy_ids=list(output.ids),
            greedy_text=output.text,
            greedy_log_probs=list(output.log_probs),
            greedy_margins=[min(abs(own - top[x]) for x in top if x != token) for token, own, top in steps],
            greedy_top_ids=[next(iter(top)) for top in trace.top],
        )
    return Answers("", rows)


@contextlib.contextmanager
def _here() -> Iterator[Run]:
    """Workers are kept from GPUs, so an export on one is asked in this process."""
    try:
        yield lambda function, *arguments: function(*arguments)
    finally:
        unload()


def _running_on(placement: Placement) -> str:
    return "" if placement.device == "cpu" else f", running on {placement.device} in {placement.dtype}"
