"""What the oracle and a text export are asked, and which checks their replies face."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

from t5_export.models.text import TextModel, require_seq2seq
from t5_export.runtime.api.options import CUTS, READING_OPTIONS, TABLE, Options
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.verification import comparison, consistency, oracle_choice, quality, ranking
from t5_export.verification.artifact import Artifact, Call, Outputs, Place, best_texts
from t5_export.verification.asking import Asking
from t5_export.verification.consistency import OwnChoices
from t5_export.verification.oracles.question import (
    LEAST_SEARCHED,
    Answer,
    Answers,
    Prompt,
    Question,
    worth_finishing,
)
from t5_export.verification.report import Check
from t5_export.verification.settings import VerificationSettings

GREEDY_LENGTH = 20
_LEAST_FOR_A_SHARE = 5  # Rows.
_SAMPLE_STRIDE = 3

Await = Callable[[], Answers]  # The oracle may still be at work, so the artifact is asked first.


class Exam(abc.ABC):
    oracle: oracle_choice.Oracle
    question: Question
    weakness = ""  # Why passing it is less than being verified.

    def __init__(
        self,
        model: TextModel,
        settings: VerificationSettings,
        in_other_languages: bool = False,
        is_cut_asked: bool = False,
    ) -> None:
        self.model, self._settings, self._policy = model, settings, model.policy
        self._asking = Asking(self._policy, model.vocabulary)
        self._prompts = self._asking.prompts(settings, in_other_languages, is_cut_asked)
        self._texts = [prompt.text for prompt in self._prompts]

    def artifact(self, place: Place, call: Call) -> Artifact:
        return Artifact(place, call, self._policy, self._asking.languages_to_send(self._prompts))

    @abc.abstractmethod
    def checks(self, artifact: Artifact, answers: Await) -> list[Check]: ...


class EstimatorExam(Exam):
    """The graph is Mesh-TF's own arithmetic, so only its text is compared."""

    def __init__(self, model: TextModel, settings: VerificationSettings) -> None:
        super().__init__(model, settings)
        self.oracle = oracle_choice.mesh(model)
        options = self._policy.defaults
        if options.temperature:
            options = dataclasses.replace(
                consistency.as_greedy(options), seed=-1, **{name: TABLE[name].default for name in CUTS}
            )
            self.weakness = (
                "An estimator graph's samples cannot be compared, so only their presence was checked."
            )
        self.question = Question(self._prompts, 0, options)

    def checks(self, artifact: Artifact, answers: Await) -> list[Check]:
        texts = [row["outputs"] for row in artifact.serve(self._texts)]
        expected = [answer.searched_text or "" for answer in answers().rows]
        if self._policy.defaults.temperature:
            return [consistency.of_silence("replies", texts, expected)]
        return [comparison.equal("text", texts, expected)]


@dataclasses.dataclass(frozen=True)
class Replies:
    """What shows that a back end computes the model. The rest of an export is the same for all of them."""

    part: slice  # Of the prompts.
    embedded: list[Outputs]
    forced: list[Outputs] = dataclasses.field(default_factory=list)
    greedy: list[Outputs] = dataclasses.field(default_factory=list)
    retold: list[Outputs] = dataclasses.field(default_factory=list)  # `score` of greedy texts, for a gate.
    checks: tuple[Check, ...] = ()  # Those that need no oracle.


class NativeExam(Exam):
    def __init__(self, model: TextModel, settings: VerificationSettings) -> None:
        self._has_decoder = require_seq2seq(model).architecture.decoder_layers > 0
        # Only transformers finds out by itself where to cut, as it does for a sentence encoder.
        is_cut_asked = model.source.kind == "huggingface" and (
            model.policy.defaults.truncate or not self._has_decoder
        )
        super().__init__(model, settings, self._has_decoder, is_cut_asked)
        self.oracle = oracle_choice.choose(require_seq2seq(model), settings.oracle)
        policy, defaults = self._policy, self._policy.defaults
        self._writes = self._has_decoder and not policy.choices  # With choices, generate chooses too.
        # One near tie changes a whole search, so a quantized export's cannot be held to the oracle's.
        self._is_comparable = self._writes and not (defaults.temperature or settings.gate)
        length = min(GREEDY_LENGTH, policy.decode_length_limit)
        is_opened = self._writes and not self._is_comparable and consistency.overrules_freely(policy)
        self.question = Question(
            self._prompts,
            length,
            defaults if self._is_comparable and not defaults.is_plain_greedy else None,
            consistency.as_greedy(defaults) if is_opened else None,
        )
        self._greedy = plain_greedy(defaults, length)

    def checks(self, artifact: Artifact, answers: Await) -> list[Check]:
        replies, gate = self.replies(artifact), self._settings.gate
        refusal = self._of_long_input(artifact)
        if not self._has_decoder:
            return self.of_replies(replies, answers().rows) + refusal
        ranked = []
        if self._settings.has_rank:
            ranked = ranking.checks(artifact, self._prompts, self.model, is_quantized=gate is not None)
        served = self._of_default(artifact, replies.greedy, answers)
        if gate and self._writes:  # The oracle's text shows more steps, wherever the two texts part.
            texts = self._own(artifact, self._prompts).scorable(row.greedy_text for row in answers().rows)
            replies = dataclasses.replace(replies, retold=artifact.score(self._texts, texts))
        settings = comparison.settings(answers().settings, self._policy.defaults)
        return self.of_replies(replies, answers().rows) + served + ranked + settings + refusal

    def replies(self, artifact: Artifact, is_brief: bool = False) -> Replies:
        """A gate has many prompts for the sake of its averages. `is_brief` asks only a sample of those."""
        gate = self._settings.gate
        part = slice(None, None, _SAMPLE_STRIDE if is_brief and gate else 1)
        prompts, texts = self._prompts[part], self._texts[part]
        embedded = artifact.embed(texts)
        if not self._has_decoder:
            return Replies(part, embedded)
        forced = artifact.score(texts, [prompt.target for prompt in prompts])
        if not self._writes:
            return Replies(part, embedded, forced)
        greedy = artifact.generate(texts, **vars(self._greedy))
        if not gate:
            return Replies(part, embedded, forced, greedy)
        own, written = self._own(artifact, prompts), best_texts(greedy)
        retold = artifact.score(texts, own.scorable(written))
        followed = own.of_greedy("greedy text", written, self._greedy)
        return Replies(part, embedded, forced, greedy, retold, (followed,))

    def of_replies(self, replies: Replies, answers: list[Answer]) -> list[Check]:
        gate, forced, answers = self._settings.gate, replies.forced, answers[replies.part]
        checks = [comparison.token_ids(answers, forced)] if forced else []
        is_comparable = bool(forced) and checks[0].passed
        if gate:
            if is_comparable:
                checks += quality.of_decoder(
                    answers, forced, replies.retold, best_texts(replies.greedy), gate
                )
            return [*checks, quality.embeddings(answers, replies.embedded, gate), *replies.checks]
        checks.append(comparison.embeddings(answers, replies.embedded))
        if is_comparable:
            checks.append(comparison.log_probabilities(answers, forced))
        return checks + (comparison.of_greedy(answers, replies.greedy, self.model) if replies.greedy else [])

    def _own(self, artifact: Artifact, prompts: Sequence[Prompt]) -> OwnChoices:
        return OwnChoices(artifact, self._policy, self.model.vocabulary, prompts)

    def _of_long_input(self, artifact: Artifact) -> list[Check]:
        if (text := self._asking.too_long(self._prompts[0])) is None:
            return []
        is_refused = artifact.refuses(text, like=self._texts[0])
        return [Check("an input that is too long", is_refused, "is refused" if is_refused else "is answered")]

    def _of_default(self, artifact: Artifact, greedy: list[Outputs], answers: Await) -> list[Check]:
        if not greedy:
            return []
        defaults = self._policy.defaults
        have_ended = [row["output_tokens"] < self.question.greedy_length for row in greedy]
        least = LEAST_SEARCHED if self._is_comparable else _LEAST_FOR_A_SHARE
        places = worth_finishing(have_ended, defaults.max_decode_length, least)
        if not self._is_comparable:
            own = self._own(artifact, [self._prompts[place] for place in places])
            return own.of_default(lambda: [answers().rows[place] for place in places])
        texts = [self._texts[place] for place in places]
        # A row that comes alone may take another path through the graph.
        served = [row["outputs"] for row in artifact.serve(texts) + artifact.serve(texts[:1])]
        searched = []
        if self.question.options:
            searched = artifact.generate(texts, n_best=min(defaults.beam_size, self._policy.n_best_limit))
        expected = [answers().rows[place] for place in (*places, places[0])]
        if searched:
            rules = comparison.of_rules(served, defaults, Tokenizer(self.model.vocabulary))
            return [comparison.of_searched_default(expected, served, [*searched, searched[0]]), *rules]
        return [comparison.of_greedy_default(expected, served, self.model, self.question.greedy_length)]


def plain_greedy(defaults: Options, length: int) -> Options:
    """It keeps only what shapes the input."""
    kept = {name: getattr(defaults, name) for name in READING_OPTIONS}
    return Options(max_decode_length=length, **kept)
