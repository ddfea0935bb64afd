"""Opens an export. The ONNX model puts the text side, the scheduler and a back end together."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from . import machine, versions
from .api.calls import Activity, Call, Kind, Placement, Result, Text, require_rules_kept
from .api.errors import CLOSED, NotANumber, RowError
from .api.model import Model, checked_texts, warned
from .api.signatures import Signature, standard_signatures
from .backends import open_backend
from .backends.seam import Backend, BackendError
from .decoding.encoding import EmbeddingBatch, ForcingBatch
from .decoding.search import SearchBatch, SearchContext
from .decoding.tasks import EMBEDDING, FORCING, Batch, Task
from .description import Description
from .description.architecture import Role
from .processing import CallState, Processor
from .scheduling.scheduler import Limits, Scheduler
from .scheduling.sharing import Resources, Share
from .scheduling.submissions import Submission
from .text.tokenizer import Vocabulary

# A call with more rows is tokenized and detokenized in parts, while the back end works on others.
_ROWS_AT_ONCE = 64
# Below these, tokenizing takes less time than starting a thread for it would.
_FEW_ROWS, _FEW_CHARACTERS = 16, 4096

# Groups of finished tasks, and at last the call's error or None.
_Events = queue.SimpleQueue[list[Task] | Exception | None]


class CannotLoad(OSError):
    """The message names the export, the cause and the fix."""


class LoadedModel(Model):
    """A model in this process, as users get it."""

    backend: str  # What does the arithmetic.
    instruction_set: str | None
    instruction_set_note: str  # Why a better one was passed over.

    def share(self, resources: Resources) -> None:
        """For a server of several models, before any call. TensorFlow has threads and memory of its own."""

    def translate(
        self,
        texts: Sequence[str],
        format: str = "text",
        glossary: Mapping[str, str] | None = None,
        prefix: str | None = None,
        details: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Each text as a whole document, with its layout, markup and placeholders kept.

        `format` is text, markdown, html, srt, vtt, po or json. `glossary` maps a term to its translation.
        With `details`, each is {"text": ..., "doubts": [{"source": ..., "translation": ..., "reason": ...}]}.
        """
        from .documents import Translator

        return Translator(self).translate(texts, format, glossary, prefix, details, **options)

    def summarize(self, texts: Sequence[Text], prefix: str | None = None, **options: Any) -> list[str]:
        """A summary of each text, however long. `prefix` is by default the checkpoint's own for summaries."""
        from .documents import Summarizer

        results = Summarizer(self, prefix, options).results(checked_texts(texts))
        require_rules_kept(results)
        return [result.text for result in warned(results)]


def open(version: str, placement: Placement) -> "OnnxT5":
    """Loads a local ONNX export, or raises CannotLoad. The installed package adds the other kinds."""
    try:
        return OnnxT5(version, **vars(placement))
    except versions.DamagedExport as error:
        raise CannotLoad(str(error)) from error
    except BackendError as error:
        raise CannotLoad(f"{version} does not load: {error}") from error
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise CannotLoad(
            f"{version} does not load: {str(error).strip()}\n"
            f"Check that the packages in its {versions.REQUIREMENTS} are installed."
        ) from error


def signatures_of(description: Description) -> dict[str, Signature]:
    shape = description.architecture
    return standard_signatures(
        bool(shape.decoder_layers), shape.embedding_size, len(description.policy.choices)
    )


class OnnxT5(LoadedModel):
    gives_tokens = True
    # Not a method: the scheduler would hold the model, whose weights `del` then could not free.
    _clock = staticmethod(time.monotonic)

    def __init__(
        self,
        directory: str | os.PathLike[str],
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        **placement: Any,
    ) -> None:
        """All but `directory` are fields of `Placement`."""
        self._placement = Placement(threads, providers=providers, **placement)
        self._description = description = Description.load(os.path.abspath(directory))
        self.policy, self.signatures = description.policy, signatures_of(description)
        self.kinds = frozenset([Kind.TOKENIZE, *(signature.kind for signature in self.signatures.values())])
        self._processor = Processor(description, Vocabulary.load(description.directory))
        self.tokenizer, self._is_closed = self._processor.tokenizer, False
        pooling = [name for name, x in description.weights.index.items() if x.role == Role.POOLING.value]
        own = {name: description.weights.copies(name) for name in pooling}
        shared = {name: description.weights.read(name) for name in pooling}
        self._pooling_weights = [
            {name: own[name].get(adapter, shared[name]) for name in pooling}
            for adapter in range(1 + len(self.adapters))
        ]
        self._futures: set[Future[list[Result]]] = set()
        self._start(self._open_backend())

    def submit(self, call: Call) -> Future[list[Result]]:
        scheduler, state, events = self._scheduler_for(call), CallState(call, self._processor), _Events()
        # It stays pending to the end, since a future that is marked as running cannot be cancelled.
        future: Future[list[Result]] = Future()
        is_quick = _is_quick(call)

        def resolve() -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled.
                try:
                    future.set_result(_collect(state, events))
                except Exception as error:
                    future.set_exception(error)

        def finish(error: Exception | None) -> None:
            events.put(error)
            if is_quick:
                resolve()

        def work() -> None:
            try:
                self._feed(scheduler, submission, state)
            except Exception as error:
                finish(error)
            if not is_quick:
                resolve()

        def stop(done: Future[list[Result]]) -> None:
            state.is_over.set()
            scheduler.cancel(submission)
            self._futures.discard(done)

        submission = Submission(finish, call.deadline, _survived(call), None if is_quick else events.put)
        self._futures.add(future)
        future.add_done_callback(stop)
        if is_quick:
            work()
        else:
            # With the caller's checkpoint, at which a server's busy threads take turns.
            threading.Thread(target=contextvars.copy_context().run, args=(work,), name="t5 call").start()
        return future

    def answer(self, call: Call) -> list[Result]:
        """A caller that is alone runs the steps itself, which saves two hand-overs."""
        scheduler, state, events = self._scheduler_for(call), CallState(call, self._processor), _Events()
        is_large = len(call.rows) > _ROWS_AT_ONCE
        submission = Submission(events.put, call.deadline, _survived(call), events.put if is_large else None)
        try:
            self._feed(scheduler, submission, state, lends_thread=not is_large)
            return _collect(state, events)
        finally:
            scheduler.cancel(submission)  # After Ctrl-C.

    def activity(self) -> Activity:
        return self._own_scheduler().activity()

    def share(self, resources: Resources) -> None:
        self._scheduler.share = Share(resources, self._backend, bool(self._placement.cache_tokens))

    def close(self) -> None:
        scheduler, was_closed = self._own_scheduler(), self._is_closed
        self._is_closed = True
        for future in tuple(self._futures):
            future.cancel()
        if scheduler.close() and not was_closed:
            self._backend.close()

    def _open_backend(self) -> Backend:
        # On two cores, 16 threads took up to 1.5 times as long as two.
        threads = self._placement.threads and min(self._placement.threads, machine.usable_cores())
        return open_backend(self._description, dataclasses.replace(self._placement, threads=threads))

    def _start(self, backend: Backend) -> None:
        architecture = self._description.architecture
        special, clock = self._processor.special, self._clock
        contexts = {"": SearchContext(backend, special, self.policy, architecture.vocab_size, clock)}
        for group in set(self._processor.search_groups.values()):
            rules = self._description.token_rules[group]
            policy = dataclasses.replace(self.policy, sequence_bias=rules.sequence_bias)
            contexts[group] = SearchContext(backend, rules.special, policy, architecture.vocab_size, clock)
        pools = [functools.partial(architecture.pooling.apply, weights=x) for x in self._pooling_weights]

        def new_batch(kind: str) -> Batch:
            if kind == EMBEDDING:
                return EmbeddingBatch(backend, pools)
            return ForcingBatch(backend) if kind == FORCING else SearchBatch(contexts[kind.partition(":")[2]])

        self._backend, self.backend, self.dtype = backend, backend.name, backend.dtype
        self.instruction_set, self.instruction_set_note = (
            backend.instruction_set,
            backend.instruction_set_note,
        )
        rows = self._placement.batch_rows or backend.batch_rows
        self._limits = Limits(rows, backend.capacity, backend.lanes_for)
        self._scheduler, self._process = Scheduler(new_batch, self._limits, clock), os.getpid()

    def _own_scheduler(self) -> Scheduler:
        """A fork copies no threads. If it caught one in the middle of a call, the back end is opened anew."""
        if self._process != os.getpid():
            self._inherited = self._scheduler
            self._start(self._backend if self._inherited.is_idle or self._is_closed else self._open_backend())
        return self._scheduler

    def _scheduler_for(self, call: Call) -> Scheduler:
        if self._is_closed:
            raise RuntimeError(CLOSED)
        assert call.kind in self.kinds, "`options` refuses any other"
        return self._own_scheduler()

    def _feed(
        self, scheduler: Scheduler, submission: Submission, state: CallState, lends_thread: bool = False
    ) -> None:
        try:
            order, size = state.order(), max(_ROWS_AT_ONCE, self._limits.slots)
            last = max(len(order) - 1, 0) // size * size
            for first in range(0, last, size):
                scheduler.submit(submission, state.tasks(order[first : first + size]), is_last=False)
                if submission.is_over:
                    return
            tasks = state.tasks(order[last:])
        except BaseException:
            scheduler.withdraw(submission)
            raise
        scheduler.submit(submission, tasks, lends_thread=lends_thread)


def _is_quick(call: Call) -> bool:
    """Whether its text side may run on the caller's thread and on a lane's, without holding up either."""
    rows = call.rows
    if len(rows) > _FEW_ROWS or any(row.options.has_rules for row in rows):
        return False
    return sum(len(row.text) + sum(map(len, row.targets)) for row in rows) <= _FEW_CHARACTERS


def _survived(call: Call) -> tuple[type[Exception], ...]:
    return (RowError, NotANumber) if call.row_errors else ()


def _collect(state: CallState, events: _Events) -> list[Result]:
    while isinstance(event := events.get(), list):
        state.finish(event)
    if event:
        raise state.blamed(event)
    state.finish()
    return state.results
