"""The whole job: read, protect, split, ask until every piece is answered, and put together again."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from ..api.calls import Kind
from ..api.cancellation import cancellable
from ..api.errors import OptionError
from ..api.languages import NO_TARGET
from ..api.model import Model
from ..api.options import Options, Policy, spaced_prefix
from . import asking, carrying, mending, writing
from .checks import Checker, Reason
from .formats import FORMATS, SYNTAXES, DocumentTexts
from .glossary import Glossary
from .passage import Document, Passage
from .pieces import Sentence, sentences_of
from .protection import protect

_BYTE_ORDER_MARK = "\ufeff"
_BRACKETS = "".join(carrying.STYLES[0][1])


class Doubt(TypedDict):
    """A sentence that a person should read. Both texts are spelled as in their documents."""

    source: str
    translation: str
    reason: str


class Translator:
    """Safe to use from several threads."""

    def __init__(self, model: Model) -> None:
        if Kind.GENERATE not in model.kinds:
            raise OptionError("this export does not generate text, so it cannot translate")
        self._model = model

    def translate(
        self,
        texts: Sequence[str],
        format: str = "text",
        glossary: Mapping[str, str] | None = None,
        prefix: str | None = None,
        details: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Texts, or with `details` for each a dictionary of its "text" and its "doubts"."""
        if isinstance(texts, str | bytes):
            raise OptionError("pass a list of texts, not one string")
        if not isinstance(format, str) or format not in FORMATS:
            raise OptionError(f"format must be one of {', '.join(FORMATS)}, not {format!r:.40}")
        if prefix is not None and not isinstance(prefix, str):
            raise OptionError(f"prefix must be text, not {prefix!r:.40}")
        terms = Glossary(glossary)
        language, options = _language_and_options(self._model.policy, prefix, options)
        target = _target_code(self._model.policy, prefix, options)
        asker = asking.Asker(self._model, spaced_prefix(prefix or ""), options)
        opened = [_open(text, format, (language, target)) for text in cancellable(texts)]
        found = iter(_translated([x for _, own in opened for x in own.texts], asker, terms, language, target))
        results: list[Any] = []
        for mark, contents in opened:
            own = list(itertools.islice(found, len(contents.texts)))
            text = mark + contents.write([text for text, _ in own])
            results.append(
                {"text": text, "doubts": [x for _, some in own for x in some]} if details else text
            )
        return results


def _translated(
    texts: list[tuple[str, str]], asker: asking.Asker, terms: Glossary, language: str, target: str
) -> list[tuple[str, list[Doubt]]]:
    """Each text comes with the name of its syntax."""
    documents = [_read(text, syntax) for text, syntax in cancellable(texts)]
    prose = "".join(part.text for document in documents for part in document if isinstance(part, Passage))
    if not prose:
        return [(text, []) for text, _ in texts]
    lacking = asker.lacking(prose + _composed(prose) + _BRACKETS + mending.LETTERS)
    protected = [
        [x if isinstance(x, str) else protect(x, terms, lacking) for x in cancellable(d)] for d in documents
    ]
    passages = (part for document in protected for part in document if isinstance(part, Passage))
    sentences = {passage: sentences_of(passage, language) for passage in cancellable(passages)}
    _translate([x for own in sentences.values() for x in own], Checker(asker, lacking, language), lacking)
    pieces = {key: [x for one in own for x in one.translated] for key, own in sentences.items()}
    results = []
    for (_, syntax), source, document in cancellable(zip(texts, documents, protected, strict=True)):
        text, reverted = writing.written(source, document, pieces, SYNTAXES[syntax], (language, target))
        doubts = (_doubts(sentences[x], x in reverted) for x in document if isinstance(x, Passage))
        results.append((text, list(itertools.chain(*doubts))))
    return results


def _composed(text: str) -> str:
    """Its letters with their accents, in parts that overlap: a long run of accents takes quadratic time."""
    starts = cancellable(range(0, len(text), 200))
    return "".join(unicodedata.normalize("NFC", text[start : start + 210]) for start in starts)


def _translate(pending: list[Sentence], checker: Checker, lacking: set[str]) -> None:
    """Each round is one batch: first the sentences, then whatever must be asked again or in parts."""
    while pending := [sentence for sentence in cancellable(pending) if sentence.pending]:
        prompts = [[piece.prompts(lacking) for piece in cancellable(x.pending)] for x in pending]
        outputs = iter(checker.outputs([x for pieces in prompts for own in pieces for x in own]))
        for sentence, pieces in zip(pending, prompts, strict=True):
            sentence.take([[next(outputs) for _ in own] for own in pieces])


def _doubts(sentences: list[Sentence], is_reverted: bool) -> Iterator[Doubt]:
    for sentence in cancellable(sentences):
        passage, start, end = sentence.passage, sentence.start, sentence.end
        if reasons := sentence.reasons | ({Reason.MARKUP} if is_reverted and sentence.translated else set()):
            source = passage.source(start, end)
            written = source if is_reverted else writing.excerpt(passage, sentence.translated, start, end)
            reason = next(x for x in Reason if x in reasons)
            yield Doubt(source=source.strip(), translation=written.strip(), reason=reason.value)


def _language_and_options(
    policy: Policy, prefix: str | None, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The language by whose rules sentences end, and the options that the model gets."""
    if policy.choices:
        raise OptionError("this export answers with one of its choices, so it cannot translate")
    languages, defaults = policy.languages, _defaults(policy, options)
    source = options.get("source_language") or defaults.source_language
    target = options.get("target_language") or defaults.target_language
    if not languages or (prefix and not target and not languages.is_required):
        options = {name: value for name, value in options.items() if name != "source_language"}
    elif prefix is None and not (target or policy.prefix) and any(pair.prefix for pair in languages.pairs):
        raise OptionError(f"{languages.missing('target')}. If the model needs no prefix, give an empty one")
    policy.options(options)
    if languages and not languages.reads_any:
        read = [languages.find(source, "source")] if source else languages.of("source")
        source = read[0].usual_code if len(read) == 1 else ""
    if len(languages.pairs) == 1 and not languages.pairs[0].prefix:  # They only label the model.
        options = {name: value for name, value in options.items() if name not in asking.LANGUAGES}
    return str(source or "en").replace("_", "-").lower().partition("-")[0], options


def _defaults(policy: Policy, options: Mapping[str, Any]) -> Options:
    return policy.options({"adapter": options.get("adapter")})


def _target_code(policy: Policy, prefix: str | None, options: Mapping[str, Any]) -> str:
    """The target language's code in BCP 47, or "" if nothing tells it."""
    languages = policy.languages
    told = options.get("target_language") or _defaults(policy, options).target_language
    told = told or next(
        (x.target for x in languages.pairs if x.prefix.strip() == (prefix or policy.prefix).strip()), ""
    )
    found = languages.find(told, "target") if told and languages else NO_TARGET
    return "" if found is NO_TARGET else found.usual_code.replace("_", "-")


def _open(text: str, format: str, languages: tuple[str, str]) -> tuple[str, DocumentTexts]:
    """The byte order mark to write, and the texts. Gettext takes no such mark."""
    if not isinstance(text, str):
        raise OptionError(f"expected text, not {type(text).__name__}")
    _require_encodable(text)
    rest = text.removeprefix(_BYTE_ORDER_MARK)
    return "" if format == "po" else text[: len(text) - len(rest)], FORMATS[format](rest, languages)


def _require_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(f"a text has half of a surrogate pair at character {error.start}") from None


def _read(text: str, syntax: str) -> Document:
    _require_encodable(text)  # JSON can spell what its file cannot hold.
    return ["", *SYNTAXES[syntax].read(text)]
