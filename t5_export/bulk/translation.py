"""Whole texts through `runtime.documents`. Their sentences are what is journalled and sent to a cluster."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from t5_export.bulk import answering, runners
from t5_export.bulk.operation import Operation, Outcome
from t5_export.bulk.prediction import refuse_idle_options
from t5_export.bulk.records import Record
from t5_export.bulk.runners import Call, Runner
from t5_export.errors import InputError
from t5_export.runtime import documents
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.options import READING_OPTIONS
from t5_export.runtime.service import Reply


@dataclasses.dataclass(frozen=True)
class TranslationSettings:
    format: str = "text"
    glossary: Mapping[str, str] | None = None
    prefix: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def prepare(self, runner: Runner) -> Operation:
        return Translation(runner, self)


class Translation(Operation):
    needs_trial, can_cut = True, False

    def __init__(self, runner: Runner, settings: TranslationSettings) -> None:
        if "outputs" not in getattr(runner.signatures.get("serving_default"), "outputs", ()):
            raise InputError(
                "this export does not generate text, so it cannot translate.\nName one that does."
            )
        if "truncate" in settings.options:
            raise InputError("a translation splits a long text, and never cuts it.\nLeave out truncate.")
        if runner.policy and not runner.policy.choices:
            decoding = {
                name: value for name, value in settings.options.items() if name not in READING_OPTIONS
            }
            refuse_idle_options(decoding, runner.policy)
        self._settings, self.options, self.rows_per_batch = settings, settings.options, runner.rows_per_call
        self.identity = dataclasses.asdict(settings)

    def start(self, runner: Runner, records: Sequence[Record]) -> Future[list[Outcome]]:
        translator = documents.Translator(functools.partial(_rows, runner), runner.signatures, runner.policy)
        return runners.in_background(lambda: self._by_halves(translator, [x.texts[0] for x in records]))

    def outcomes(self, result: list[Outcome]) -> list[Outcome]:
        return result

    def _by_halves(self, translator: "documents.Translator", texts: list[str]) -> list[Outcome]:
        """Halving finds the text at fault, and still translates the others together."""
        settings = self._settings
        try:
            found = translator.translate(
                texts, settings.format, settings.glossary, settings.prefix, **settings.options
            )
        except ImportError as error:
            raise InputError(str(error)) from error
        except ValueError as error:
            if len(texts) == 1:
                return [Outcome(error=str(error))]
            half = len(texts) // 2
            return self._by_halves(translator, texts[:half]) + self._by_halves(translator, texts[half:])
        return [Outcome({"outputs": text}) for text in found]


def _rows(runner: Runner, signature: str, prompts: list[str], options: Mapping[str, Any]) -> list[Any]:
    """`documents.ask` makes one call and waits for it, so several of them run side by side."""

    def call(name: str, inputs: Mapping[str, Any], options: Mapping[str, Any], only: Any) -> Reply:
        texts = {key: inputs[key] for key in ("inputs", "choices") if key in inputs}
        reply = runner.submit(Call(name, texts, dict(options), only)).result()
        if error := next(filter(None, reply.errors), None):
            raise OptionError(error)
        return reply

    def start(part: list[str]) -> Future[Any]:
        return runners.in_background(lambda: documents.ask(call, runner.signatures, signature, part, options))

    size = runner.rows_per_call
    parts = (prompts[first : first + size] for first in range(0, len(prompts), size))
    return [row for _, rows in answering.overlapped(runner, parts, start) for row in rows]
