"""Translates each document of a folder into a file of the same name in another."""

import collections
import contextlib
import dataclasses
import io
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from t5_export.artifacts import loading
from t5_export.bulk import (
    answering,
    compression,
    hand_work,
    input_file,
    journal,
    output_file,
    predict,
    tables,
)
from t5_export.bulk.operations import Translated, TranslationSettings
from t5_export.bulk.review import Review
from t5_export.bulk.tables import base
from t5_export.bulk.tables.plain import Document
from t5_export.errors import CheckFailed, InputError
from t5_export.runtime import documents
from t5_export.runtime.api.calls import Result
from t5_export.system import files, streams
from t5_export.system.tally import Tally, warn

_BATCH_CHARACTERS = 2**16  # About 600 sentences. A few batches run at once, and no more are in memory.
# They lie among a site's pages, have a document's suffix, and would break in translation.
_OF_TOOLS = re.compile(
    r"node_modules|(package(-lock)?|composer|[jt]sconfig.*|_category_)\.json|(requirements.*|robots|CMakeLists)\.txt"
)


class _File(NamedTuple):
    name: str  # Below the folder.
    format: str
    document: Document


def translate(path: str, settings: predict.PredictSettings, format: str | None, glossary: str | None) -> None:
    """`format` holds for every file. Without it, each goes by its suffix."""
    translation, version = settings.operation, loading.find_version(path)
    assert isinstance(translation, TranslationSettings)
    folder, review = _Folder(settings, format, version, glossary), Review(settings.review_file)
    with contextlib.ExitStack() as stack:
        model, pace = stack.enter_context(answering.opened(version, settings.placement, settings.scheduler))
        operation = translation.prepare(model, pace)
        answering.try_out(model, operation)
        os.makedirs(folder.output, exist_ok=True)
        if settings.review_file:
            output_file.check(settings.review_file, None, None, version, "--review_file")
        stack.enter_context(review.listing())
        kept, job = (
            os.path.join(folder.output, ".translate.resume"),
            predict.job(version, settings, operation, model.dtype),
        )
        model = stack.enter_context(journal.open_journal(kept, model, job, folder.output, settings.resume))

        def start(batch: list[_File]) -> Future[list[Result]]:
            own = dataclasses.replace(translation, format=batch[0].format).prepare(model, pace)
            return own.start(model, [[file.document.content] for file in batch])

        answered = stack.enter_context(contextlib.closing(pace.overlapped(folder.batches(pace.rows), start)))
        for batch, results in answered:
            for file, result in zip(batch, results, strict=True):
                if folder.write(file, result) and isinstance(result, Translated):
                    review.add(file.name, result.doubts)
    with contextlib.suppress(FileNotFoundError):
        os.remove(kept)
    review.report()
    if folder.failures:
        raise CheckFailed(
            f"{folder.failures:,} of the files could not be translated, and {folder.written:,} were.\n"
            "Each is named above."
        )
    if not (folder.written or folder.kept):
        raise InputError(f"{settings.input.file} has no file to translate.\nSay what they are with --format.")


class _Folder:
    """Both folders go by their real paths, so no link can hide where a file is."""

    def __init__(
        self, settings: predict.PredictSettings, format: str | None, version: str, glossary: str | None
    ) -> None:
        source, output, review = settings.input.file or "", settings.output.file, settings.review_file
        if settings.input.is_table or settings.input.lines or settings.output.column:
            raise InputError(f"{source} is a folder of documents.\nLeave out the flags for tables and lines.")
        if not output or files.is_remote(output) or (os.path.exists(output) and not os.path.isdir(output)):
            raise InputError(f"{source} is a folder.\nName a folder on a local disk with --output_file.")
        self.input, self.output = os.path.realpath(source), os.path.realpath(output)
        if os.path.exists(output) and os.path.samefile(source, output):
            raise InputError(f"{output} is the input folder too.\nChoose another --output_file.")
        self._settings, self._format, self._version = settings, format, version
        self._others = [os.path.realpath(path) for path in (glossary, review) if path]
        if review and self._is_input(os.path.realpath(review)) and self._format_of(review):
            raise InputError(f"{review} would be one of the inputs.\nChoose another --review_file.")
        self._own_outputs = hand_work.OwnOutputs(self.output)
        self.written = self.kept = self.failures = 0

    def batches(self, most_files: int) -> Iterator[list[_File]]:
        """Each has one format."""
        waiting: dict[str, list[_File]] = collections.defaultdict(list)
        for name, format in self._names():
            with self._costing_only(name):
                if not self._keeps(name):
                    waiting[format].append(_File(name, format, self._read(name, format)))
            size = sum(len(file.document.content) for file in waiting[format])
            if size >= _BATCH_CHARACTERS or len(waiting[format]) >= most_files:
                yield waiting.pop(format)
        yield from filter(None, waiting.values())

    def write(self, file: _File, result: Result) -> bool:
        with self._costing_only(file.name):
            if result.error:
                raise InputError(f"{result.error}.")
            if self._keeps(file.name):  # It may have been edited meanwhile.
                return False
            path, tally, content = self._destination(file.name), Tally(), io.BytesIO()
            os.makedirs(os.path.dirname(path), exist_ok=True)
            output_file.check(path, None, None, self._version)
            with compression.packing(content, file.name) as packed:
                output = base.Output(packed, Document.kind, ["output"], tally, self._settings.output.encoding)
                writer = file.document.writer(output)
                writer.write(list(file.document.records(tally)), [[result.text]])
                writer.close()
            self._own_outputs.add(content.getvalue())  # First, so that a kill leaves no output unknown.
            with output_file.open_whole(path) as stream:
                stream.write(content.getvalue())
            self.written += 1
            return True
        return False

    def _keeps(self, name: str) -> bool:
        if self._own_outputs.may_replace(self._destination(name), os.path.join(self.input, name)):
            return False
        self.kept += 1
        path = os.path.join(self._settings.output.file or "", name)
        warn(f"kept {path}: someone else wrote or changed it. Delete it to have it translated again.")
        return True

    def _names(self) -> Iterator[tuple[str, str]]:
        def unlisted(error: OSError) -> None:
            self._fail(os.path.relpath(error.filename, self.input), error.strerror)

        for directory, folders, names in os.walk(self.input, onerror=unlisted):
            below = os.path.relpath(directory, self.input)
            folders[:] = [x for x in sorted(folders) if self._is_taken(os.path.join(below, x))]
            for name in (os.path.normpath(os.path.join(below, x)) for x in sorted(names)):
                if self._is_taken(name):
                    yield name, self._format_of(name)

    def _is_taken(self, name: str) -> bool:
        path = os.path.normpath(os.path.join(self.input, name))
        real, is_folder = os.path.realpath(path), os.path.isdir(path)
        if path == self.output or real in self._others:
            return False
        reasons: Sequence[tuple[bool, str]] = (
            (os.path.basename(path).startswith("."), "it is hidden"),
            (bool(_OF_TOOLS.fullmatch(os.path.basename(path))), "it belongs to a tool"),
            (os.path.exists(os.path.join(path, hand_work.RECORD)), "it is a translation itself"),
            (not self._is_input(real), "it is a link that leads out of the input"),
            (is_folder and real != path, "it is a link to a folder"),
            (not is_folder and not os.path.isfile(path), "it is not a regular file"),
            (not is_folder and not self._format_of(name), "there is no reader for its suffix"),
        )
        if reason := next((reason for holds, reason in reasons if holds), None):
            warn(f"left out {os.path.normpath(name)}: {reason}.")
        return not reason

    def _format_of(self, name: str) -> str:
        return self._format or documents.SUFFIXES.get(compression.suffix_inside(name), "")

    def _is_input(self, real: str) -> bool:
        is_output = _is_in(self.output, self.input) and _is_in(real, self.output)
        return _is_in(real, self.input) and not is_output

    def _read(self, name: str, format: str) -> Document:
        with input_file.open_input(os.path.join(self.input, name), self._settings.input.encoding) as file:
            if tables.binary_kind(file):
                raise InputError("it is not text.")
            return Document(file, format)

    def _destination(self, name: str) -> str:
        path = os.path.join(self.output, name)
        if os.path.realpath(path) != path:
            raise InputError(f"{path} leads elsewhere, through a link.\nRemove the link.")
        if self._is_input(path) or path in self._others:
            raise InputError(f"this run needs {path}.\nChoose another --output_file.")
        return path

    @contextlib.contextmanager
    def _costing_only(self, name: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self._fail(name, error)

    def _fail(self, name: str, cause: object) -> None:
        self.failures += 1
        streams.warn(f"{name} was not translated: {' '.join(str(cause).splitlines())}")


def _is_in(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder
