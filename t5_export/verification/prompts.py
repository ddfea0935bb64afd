"""The built-in text of verification, as pairs of an input and a plausible target, and prompts made of it."""

import dataclasses
from collections.abc import Callable

from t5_export.errors import InputError
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.limits import INPUT_MASKED
from t5_export.runtime.api.options import Policy
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.verification.oracles.question import OraclePrompt
from t5_export.verification.settings import VerificationSettings

_GERMAN = "translate English to German: "
_FRENCH = "translate English to French: "

_REPORT = (
    "The town council voted on Tuesday to rebuild the old river bridge, which has been closed to "
    "lorries since engineers found cracks in two of its five arches last spring. The work will cost "
    "about 4.2 million euros and take eighteen months. Shop owners on the north bank said that the "
    "long detour had cut their takings by a third, and asked for a temporary footbridge. The mayor "
    "promised an answer before the end of the year, but warned that the regional government had not "
    "yet agreed to pay its share. A ferry will run every twenty minutes until then, and school buses "
    "will be allowed to cross one at a time."
)

# Between them these have sentinels, unknown characters, no text at all, and a length that reaches
# the last position bucket.
PAIRS = (
    (_GERMAN + "The house is wonderful.", "Das Haus ist wunderbar."),
    (_FRENCH + "We missed the last train and had to walk home.", "Nous avons raté le dernier train."),
    ("The <extra_id_0> walks in <extra_id_1> park.", "<extra_id_0> dog <extra_id_1> the <extra_id_2>"),
    ("question: Who wrote it? context: Zoë Müller wrote it in 2019 (東京).", "Zoë Müller"),
    ("", "Yes."),
    ("summarize: " + _REPORT, "the town council voted on Tuesday to rebuild the old river bridge ."),
)

# A quantized model is judged by averages, which need more text.
MORE_PAIRS = (
    (
        _GERMAN + "Prices rose faster than wages for the third year in a row.",
        "Die Preise stiegen das dritte Jahr in Folge schneller als die Löhne.",
    ),
    (
        _GERMAN + "Please close the window before you leave the office.",
        "Bitte schließen Sie das Fenster, bevor Sie das Büro verlassen.",
    ),
    (
        _GERMAN + "The doctor said that he should rest for a week.",
        "Der Arzt sagte, dass er sich eine Woche ausruhen solle.",
    ),
    (
        _GERMAN + "Nobody knows how long the negotiations will last.",
        "Niemand weiß, wie lange die Verhandlungen dauern werden.",
    ),
    (
        _GERMAN + "The museum is closed on Mondays and public holidays.",
        "Das Museum ist montags und an Feiertagen geschlossen.",
    ),
    (
        _GERMAN + "Our team won the match in the final minute.",
        "Unsere Mannschaft gewann das Spiel in der letzten Minute.",
    ),
    (
        _GERMAN + "The government wants to build 40,000 new homes.",
        "Die Regierung will 40.000 neue Wohnungen bauen.",
    ),
    (
        _GERMAN + "I have never seen so much snow in April.",
        "Ich habe noch nie so viel Schnee im April gesehen.",
    ),
    (
        _FRENCH + "The children are playing in the garden behind the school.",
        "Les enfants jouent dans le jardin derrière l'école.",
    ),
    (
        _FRENCH + "This report was published by the ministry last month.",
        "Ce rapport a été publié par le ministère le mois dernier.",
    ),
    (
        _FRENCH + "Could you tell me where the nearest station is?",
        "Pourriez-vous me dire où se trouve la gare la plus proche?",
    ),
    (
        _FRENCH + "The company expects its sales to fall next year.",
        "L'entreprise s'attend à une baisse de ses ventes l'an prochain.",
    ),
    ("question: How long will the work take? context: " + _REPORT, "eighteen months"),
    (
        "summarize: Heavy rain flooded dozens of cellars overnight, and firefighters were called out "
        "more than two hundred times. Nobody was hurt.",
        "heavy rain flooded dozens of cellars overnight . nobody was hurt .",
    ),
    ("cola sentence: The books is on the table.", "unacceptable"),
    ("sst2 sentence: A warm, funny and beautifully acted film.", "positive"),
    ("mnli hypothesis: It is dry outside. premise: It has rained all day.", "contradiction"),
    (
        "Answer the question. Why do leaves change colour in autumn?",
        "The trees stop making chlorophyll as the days get shorter.",
    ),
)

# Each is asked in another of a translator's language pairs, within one batch.
IN_OTHER_LANGUAGES = (
    ("The garden is quiet.", "Der Garten ist ruhig."),
    ("Das Wetter ist heute gut.", "Il fait beau."),
    ("La fenêtre est ouverte.", "Fereastra este deschisă."),
)

_CHOICES_FOR_THE_ORACLE = 8
_LONGEST_CUT = 1024  # Tokens. An oracle's memory grows with the square of this.
_PAST_ANY_SENTENCE_LIMIT = 512


class PromptMaker:
    """Fits the built-in text and the user's own to a model: its limits, its prefix and its languages."""

    def __init__(self, policy: Policy, vocabulary: Vocabulary, reach: int = 0) -> None:
        """`reach` is how far to either side the encoder's windows see."""
        self._reach = reach
        self._policy, self._vocabulary, self._tokenizer = policy, vocabulary, Tokenizer(vocabulary)
        self._usual = (policy.defaults.source_language, policy.defaults.target_language)
        self._examples = policy.languages.examples() if policy.languages else []
        try:
            policy.languages.direction(*self._usual, policy.prefix)
        except OptionError:  # Then every request must name its languages.
            self._usual = self._examples[0]

    def prompts(
        self, settings: VerificationSettings, in_other_languages: bool, is_cut_asked: bool = False
    ) -> tuple[OraclePrompt, ...]:
        pairs = [*PAIRS, *(MORE_PAIRS if settings.gate else ())]
        if not any(self._vocabulary.frame):  # No library can run a model on no tokens at all.
            pairs = [pair for pair in pairs if pair[0]]
        # The last added tokens are the user's own, where there are any.
        tokens = sorted(self._vocabulary.added_tokens, key=lambda token: token[1])
        # With a pad in a target, M2M-100's forward pass and its generate() disagree on the positions.
        left_out = {self._vocabulary.special.pad, *(x.token for x in self._policy.languages.known)}
        if added := [text for text, token in tokens if token not in left_out and text[:2] != ">>"][-4:]:
            pairs.append((" and ".join(added) + " too", "".join(added)))
        pairs += self._longer_than(2 * self._reach) + (self._past_the_cut() if is_cut_asked else [])
        found = [self._fitted(text, target, self._usual) for text, target in pairs]
        own = [self._own(number, text) for number, text in enumerate(settings.inputs, 1)]
        example = (own or found)[0]
        found += [
            dataclasses.replace(example, target=x) for x in self._policy.choices[:_CHOICES_FOR_THE_ORACLE]
        ]
        # A language's token changes how a row is framed and started. A prefix is only more text.
        examples = self._examples if self._policy.languages.has_tokens else self._examples[-1:]
        others = zip(IN_OTHER_LANGUAGES, examples if in_other_languages else (), strict=False)
        return (*found, *own, *(self._fitted(*pair, languages) for pair, languages in others))

    def too_long(self, prompt: OraclePrompt) -> OraclePrompt | None:
        """A text that the export must refuse, if it is one that does not cut."""
        text = "The house is wonderful. " * (self._policy.max_input_length // 4 + 1)
        is_refused = not self._policy.defaults.truncate and self._refusal(text, prompt, is_target=False)
        return dataclasses.replace(prompt, text=text) if is_refused else None

    def _past_the_cut(self) -> list[tuple[str, str]]:
        """A text that the export cuts, or else one that a sentence encoder would have cut."""
        length = self._policy.max_input_length if self._policy.defaults.truncate else _PAST_ANY_SENTENCE_LIMIT
        return self._longer_than(length)

    def _longer_than(self, length: int) -> list[tuple[str, str]]:
        """Nothing, where the usual text is long enough, or where an oracle could not afford it."""
        text, target = PAIRS[-1]
        repeats = (length + 8) // max(len(self._tokenizer.pieces(text)), 1)
        return [(" ".join([text] * (repeats + 1)), target)] if repeats and length <= _LONGEST_CUT else []

    def _own(self, number: int, text: str) -> OraclePrompt:
        prompt = self._prompt(text, " ".join(text.split()[-12:]), self._usual)
        if not self._policy.defaults.truncate and (refusal := self._refusal(text, prompt, is_target=False)):
            raise InputError(f"input {number} of --verify_inputs cannot be answered.\n{refusal}.")
        if self._vocabulary.masks_unknown and self._tokenizer.unknown_characters(text):
            raise InputError(f"input {number} of --verify_inputs cannot be answered.\n{INPUT_MASKED}.")
        return self._fitted(text, prompt.target, self._usual)

    def _fitted(self, text: str, target: str, languages: tuple[str, str]) -> OraclePrompt:
        if self._vocabulary.masks_unknown:
            text = text.translate(dict.fromkeys(map(ord, self._tokenizer.unknown_characters(text))))
        prompt = self._prompt(text, target, languages)
        if not self._policy.defaults.truncate:
            text = _shortened(text, lambda part: self._refusal(part, prompt, is_target=False))
        target = _shortened(target, lambda part: self._refusal(part, prompt, is_target=True))
        return dataclasses.replace(prompt, text=text, target=target)

    def _prompt(self, text: str, target: str, languages: tuple[str, str]) -> OraclePrompt:
        try:
            prefix = self._policy.languages.direction(*languages, self._policy.prefix, text).prefix
        except OptionError as error:
            raise InputError(f"verification cannot ask {text[:40]!r}: {error}.") from error
        codes, defaults = self._codes(languages), self._policy.defaults
        is_usual = codes == self._codes((defaults.source_language, defaults.target_language))
        return OraclePrompt(text, target, prefix, *codes, None if is_usual else codes)

    def _codes(self, spellings: tuple[str, str]) -> tuple[str, str]:
        languages, (source, target) = self._policy.languages, spellings
        if not languages.has_tokens:
            return spellings
        return (
            source and languages.find(source, "source").code,
            target and languages.find(target, "target").code,
        )

    def _refusal(self, text: str, prompt: OraclePrompt, is_target: bool) -> str:
        policy, direction = self._policy, prompt.direction(self._policy)
        try:
            if is_target:
                self._tokenizer.encode_whole(text, policy.decode_length_limit, True, direction.target)
            else:
                self._tokenizer.encode_whole(
                    prompt.prefix + text, policy.max_input_length, frame=direction.source
                )
        except OptionError as error:
            return str(error)
        return ""


def _shortened(text: str, is_too_long: Callable[[str], object]) -> str:
    while text and is_too_long(text):
        text = text[: len(text) * 7 // 8].rstrip()
    return text
