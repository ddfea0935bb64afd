"""What the oracle and a text export are asked, and which checks their replies face."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api.calls import Output, Result
from t5_export.runtime.api.options import CUTS, READING_OPTIONS, TABLE, Options, Policy
from t5_export.runtime.description.architecture import Architecture
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.verification import comparison, ranking, replay
from t5_export.verification.artifact import Artifact, Trace
from t5_export.verification.oracles.question import (
    LEAST_SEARCHED,
    Answer,
    Answers,
    OraclePrompt,
    Question,
    worth_finishing,
)
from t5_export.verification.prompts import PromptMaker
from t5_export.verification.replay import Replay
from t5_export.verification.report import Check
from t5_export.verification.settings import VerificationSettings

_GREEDY_LENGTH = 20
_LEAST_REPLAYED = 5  # Rows.
_FLOAT_ERROR = 10 * comparison.TOLERANCE
_SERVED = "serving_default text"
_NO_IDS = (
    "This export gives no output ids, so its quantized or sampled text was not checked against the model."
)
_UNSEEDED = "A SavedModel's serving_default gives no ids, so its samples were checked through generate's."

Await = Callable[[], Answers]  # The oracle may still be at work, so the artifact is asked first.


class EstimatorChecks:
    """The graph is Mesh-TF's own arithmetic, so only its text is compared."""

    def __init__(self, policy: Policy, vocabulary: Vocabulary, settings: VerificationSettings) -> None:
        self._policy, self._vocabulary = policy, vocabulary
        options, self._samples = policy.defaults, bool(policy.defaults.temperature)
        if self._samples:
            uncut = {name: TABLE[name].default for name in (*CUTS, "seed", "temperature", "n_best")}
            options = dataclasses.replace(options, **uncut)
        self.question = Question(PromptMaker(policy, vocabulary).prompts(settings, False), 0, options)

    def run(self, artifact: Artifact, answers: Await) -> list[Check]:
        texts = [result.text for result in artifact.serve(self.question.prompts)]
        expected = [answer.searched_text or "" for answer in (*answers().rows, answers().rows[0])]
        settings = _of_settings(answers(), self._policy, self._vocabulary)
        if self._samples:
            return [comparison.of_silence("replies", texts, expected), *settings]
        return [comparison.equal("text", texts, expected), *settings]

    def caveat(self, artifact: Artifact) -> tuple[str, bool]:
        """What was not checked, and whether that is less than being verified."""
        caveat = "An estimator graph's samples cannot be compared, so only their presence was checked."
        return caveat * self._samples, self._samples


class NativeChecks:
    def __init__(
        self,
        policy: Policy,
        vocabulary: Vocabulary,
        architecture: Architecture,
        settings: VerificationSettings,
        model: Seq2SeqModel | None = None,
    ) -> None:
        """Without `model`, the checkpoint, only `of_backend` can be run."""
        self._policy, self._vocabulary, self._settings, self._model = policy, vocabulary, settings, model
        self._size, self._has_decoder = architecture.vocab_size, architecture.decoder_layers > 0
        reach = max(max(layer.window or (0,)) for layer in architecture.encoder.layers)
        self._tokenizer, self._maker = Tokenizer(vocabulary), PromptMaker(policy, vocabulary, reach)
        defaults, length = policy.defaults, min(_GREEDY_LENGTH, policy.decode_length_limit)
        self.writes = self._has_decoder and not policy.choices  # With choices, generate chooses too.
        # One near tie changes a whole search, so a quantized export's cannot be held to the oracle's.
        self._is_comparable = not (defaults.temperature or settings.gate)
        # Only transformers finds out by itself where to cut, as it does for a sentence encoder.
        is_cut_asked = model is not None and model.source.kind == "huggingface"
        is_cut_asked = is_cut_asked and (defaults.truncate or not self._has_decoder)
        is_searched = self.writes and self._is_comparable and not defaults.is_plain_greedy
        prompts = self._maker.prompts(settings, self._has_decoder, is_cut_asked)
        self.question = Question(prompts, length, defaults if is_searched else None)
        self.greedy = Options(max_decode_length=length, **{x: getattr(defaults, x) for x in READING_OPTIONS})

    def run(self, artifact: Artifact, answers: Await) -> list[Check]:
        prompts, others = self.question.prompts, []
        if self._has_decoder and self._settings.has_rank:
            others += ranking.checks(
                artifact, prompts, self._policy, self._tokenizer, bool(self._settings.gate)
            )
        if too_long := self._maker.too_long(prompts[0]):
            is_refused = bool(artifact.embed([too_long], row_errors=True)[0].error)
            detail = "is refused" if is_refused else "is answered"
            others.append(Check("an input that is too long", is_refused, detail))
        checks = self.of_backend(artifact, answers, with_defaults=True)
        return checks + others + _of_settings(answers(), self._policy, self._vocabulary)

    def caveat(self, artifact: Artifact) -> tuple[str, bool]:
        """What was not checked, and whether that is less than being verified."""
        if self.writes and not (self._is_comparable or artifact.gives_ids):
            return _NO_IDS, True
        return _UNSEEDED * (self._is_unseeded and artifact.backend == "tensorflow"), False

    def of_backend(
        self, artifact: Artifact, answers: Await, stride: int = 1, with_defaults: bool = False
    ) -> list[Check]:
        """What shows that a back end computes the model. The searches are the same code for all of them."""
        prompts, gate = self.question.prompts[::stride], self._settings.gate
        embedded = artifact.embed(prompts)
        if not self._has_decoder:
            return [comparison.embeddings(answers().rows[::stride], embedded, gate)]
        forced = artifact.score(prompts, [prompt.target for prompt in prompts])
        greedy = artifact.generate(prompts, self.greedy, with_top=bool(gate)) if self.writes else []
        rows = answers().rows[::stride]
        checks = [comparison.token_ids(rows, forced), comparison.embeddings(rows, embedded, gate)]
        if not checks[0].passed:
            return checks
        if gate:
            # The oracle's own text has the confident steps, which the targets alone would lack.
            retold = artifact.score(prompts, [x.greedy_text for x in rows], row_errors=True) if greedy else []
            checks += comparison.quality(rows, forced, retold, [x.output.text for x in greedy], gate)
            # The targets hold unlikely tokens, which rounding moves the most.
            error = 2 * max(comparison.target_gaps(rows, forced)) + replay.OWN_ROUNDING
        else:
            checks.append(comparison.within("log-probabilities", comparison.target_gaps(rows, forced)))
            error = _FLOAT_ERROR
        if greedy:
            checks += self._of_greedy(artifact, greedy, rows, error)
        if greedy and with_defaults:
            checks += self._of_defaults(artifact, greedy, rows, error)
        return checks

    @property
    def _is_unseeded(self) -> bool:
        return bool(self._policy.defaults.temperature) and self._policy.defaults.seed < 0

    def _of_greedy(
        self, artifact: Artifact, greedy: list[Trace], rows: list[Answer], error: float
    ) -> list[Check]:
        outputs, name = [trace.output for trace in greedy], "token log-probabilities"
        gaps = comparison.greedy_gaps(rows, outputs)
        if not self._settings.gate:
            checks = comparison.of_greedy(rows, outputs, self._tokenizer)
            by_ids = [comparison.output_ids(rows, outputs), comparison.within(name, gaps)]
            return checks + by_ids * artifact.gives_ids
        if not artifact.gives_ids:
            return []
        replays = self._replayed(artifact, greedy, error)
        faults = [_against_oracle(x, y) or z.fault for x, y, z in zip(rows, outputs, replays, strict=True)]
        return [_of_faults("greedy text", greedy, faults), self._of_gaps(name, greedy, replays, error, gaps)]

    def _of_defaults(
        self, artifact: Artifact, greedy: list[Trace], rows: list[Answer], error: float
    ) -> list[Check]:
        defaults, length = self._policy.defaults, self.question.greedy_length
        have_ended = [(trace.result.output_tokens or 0) < length for trace in greedy]
        least = LEAST_SEARCHED if self._is_comparable else _LEAST_REPLAYED
        places = worth_finishing(have_ended, defaults.max_decode_length, least)
        prompts, expected = (
            [greedy[place].prompt for place in places],
            [rows[x] for x in (*places, places[0])],
        )
        served = artifact.serve(prompts)
        rules = comparison.of_rules(served, defaults, self._tokenizer)
        if not self._is_comparable:
            return self._by_ids(artifact, prompts, served, expected, error) + rules
        if not self.question.options:
            return [
                comparison.of_greedy_default(
                    expected,
                    served,
                    self._tokenizer,
                    self._vocabulary.special,
                    defaults.max_decode_length,
                    length,
                )
            ]
        count = min(defaults.beam_size, self._policy.n_best_limit)
        traces = artifact.generate(prompts, dataclasses.replace(defaults, n_best=count))
        check = comparison.of_searched_default(expected, served, [x.result for x in (*traces, traces[0])])
        replays = self._replayed(artifact, traces, error) if artifact.gives_ids else []
        return [check, *self._of_generate(traces, replays, error), *rules]

    def _by_ids(
        self,
        artifact: Artifact,
        prompts: list[OraclePrompt],
        served: list[Result],
        rows: list[Answer],
        error: float,
    ) -> list[Check]:
        """Quantized or sampled text, under the export's defaults."""
        defaults = self._policy.defaults
        generate = functools.partial(artifact.generate, with_top=bool(self._settings.gate))
        traces = generate(prompts, defaults) + generate(prompts[:1], defaults)
        own = [Trace(trace.prompt, defaults, result) for trace, result in zip(traces, served, strict=True)]
        # Other company can tip a near tie on ONNX. Then serving_default's ids must stand by themselves.
        differing = {row: x for row, x in enumerate(own) if x.output.text != traces[row].output.text}
        extra = [x for x in differing.values() if x.output.ids]
        if defaults.temperature:
            traces += generate(prompts, dataclasses.replace(defaults, top_k=1, n_best=1))
        replays = self._replayed(artifact, traces + extra, error) if artifact.gives_ids else []
        if self._is_unseeded and artifact.backend == "tensorflow":
            check = comparison.of_silence(_SERVED, [x.text for x in served], [x.greedy_text for x in rows])
        else:
            of_extra, faults = iter(replays[len(traces) :]), [""] * len(own)
            for row, trace in differing.items():
                faults[row] = next(of_extra).fault if trace.output.ids else "generate gives other text"
            claim = "are generate's" + ", or sound by their own ids" * bool(extra)
            check = _of_faults(_SERVED, own, faults, claim)
        return [check, *self._of_generate(traces, replays[: len(traces)], error)]

    def _of_generate(self, traces: list[Trace], replays: list[Replay], error: float) -> list[Check]:
        if not replays:
            return []
        faults = [found.fault for found in replays]
        gaps = self._of_gaps("token log-probabilities under the defaults", traces, replays, error)
        return [_of_faults("output ids under the defaults", traces, faults), gaps]

    def _replayed(self, artifact: Artifact, traces: list[Trace], error: float) -> list[Replay]:
        if self._model:
            return artifact.run(replay.with_weights, self._model, traces, error)
        return replay.without_weights(self._policy, self._vocabulary, self._size, traces)

    def _of_gaps(
        self, name: str, traces: list[Trace], replays: list[Replay], error: float, more: Sequence[float] = ()
    ) -> Check:
        pairs = zip(replays, traces, strict=True)
        gaps = [
            gap for x, y in pairs if x.log_probs for gap in comparison.gaps(x.log_probs, y.output.log_probs)
        ]
        if not (gate := self._settings.gate):
            return comparison.within(name, gaps)
        # A control may choose unlikely tokens throughout, and the gate's figure is for ordinary text.
        ceiling = min(error / 2, gate.max_divergence) if traces[0].options.is_plain_greedy else error / 2
        return comparison.mean_at_most(name, [*gaps, *more], ceiling, "mean gap")


class AdapterChecks(NativeChecks):
    """The base's checks have covered all but an adapter's weights, and its own generation config."""

    def __init__(self, model: Seq2SeqModel, settings: VerificationSettings, is_brief: bool) -> None:
        """A brief question lacks the further prompts that steady a gate's averages."""
        self._has_defaults = os.path.exists(
            os.path.join(model.source.weights or "", "generation_config.json")
        )
        own = model if self._has_defaults else None  # To replay its own search.
        super().__init__(model.policy, model.vocabulary, model.architecture, settings, own)
        asked = dataclasses.replace(settings, gate=None) if is_brief else settings
        self.question = Question(
            self._maker.prompts(asked, self._has_decoder),
            self.question.greedy_length,
            self.question.options if self._has_defaults else None,
            compares_tokenizers=False,  # They are the base's, as the texts are.
        )

    def run(self, artifact: Artifact, answers: Await) -> list[Check]:
        checks = self.of_backend(artifact, answers, with_defaults=self._has_defaults)
        return checks + _of_settings(answers(), self._policy, self._vocabulary)


def _of_settings(answers: Answers, policy: Policy, vocabulary: Vocabulary) -> list[Check]:
    return [comparison.settings(answers.settings, policy, vocabulary.special)] if answers.settings else []


def _against_oracle(row: Answer, output: Output) -> str:
    """What a replay cannot see, since it has only this package's detokenizer and forced tokens."""
    if list(output.ids) == row.greedy_ids and output.text != row.greedy_text:
        return "the oracle has other text for its ids"
    return "it lacks a token that the oracle forces" * comparison.misses_a_forced_token(row, output)


def _of_faults(
    name: str, traces: Sequence[Trace], faults: Sequence[str], claim: str = "are sound at every token"
) -> Check:
    detail = f"{faults.count('')} of {len(faults)} outputs {claim}"
    for number, (trace, fault) in enumerate(zip(traces, faults, strict=True), 1):
        if fault:
            return Check(name, False, detail, f"output {number} is {trace.output.text!r:.120}, and {fault}")
    return Check(name, bool(faults), detail)
