"""An ONNX export as a `Service`: requests become tasks, and all tasks share one scheduler."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..backends import open_backend
from ..backends.seam import Backend
from ..decoding.options import Policy
from ..decoding.reading import EmbeddingBatch, ForcingBatch
from ..decoding.search import Decoder, SearchBatch
from ..decoding.tasks import EMBEDDING, FORCING, NotANumber
from ..description import Description
from ..description.architecture import Role
from ..handlers import Arguments, Handler, Prompter, handler_for
from ..interface import check_request
from ..service import Activity, Listener, Reply, RowError, Service
from ..signatures import described_by
from ..text.tokenizer import Vocabulary
from .requests import Request
from .scheduler import CLOSED, Limits, Scheduler
from .tasks import Batch, Task

if TYPE_CHECKING:
    from concurrent.futures import Future

# A request with more rows is tokenized and detokenized in parts, while the back end works on others.
_ROWS_AT_ONCE = 64
_ROW_FAULTS = (RowError, NotANumber)

# Groups of finished tasks, and at last the request's error or None.
_Events = queue.SimpleQueue[list[Task] | Exception | None]


class OnnxService(Service):
    policy: Policy

    def __init__(
        self,
        directory: str | os.PathLike[str],
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        slots: int | None = None,
        *,
        backend: str | Callable[[Description], Backend] = "auto",
        device: str = "cpu",
        dtype: str = "float32",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`slots` is how many decoder rows may share a step. `backend` is a name, or makes a back end."""
        description = Description.load(os.path.abspath(directory))
        self.policy, self.signatures = description.policy, described_by(description)
        self._open: Callable[[], Backend] = (
            functools.partial(backend, description)
            if callable(backend)
            else functools.partial(open_backend, description, threads, backend, device, dtype, providers)
        )
        self._slots, self._clock, self._is_closed = slots, clock, False
        self._prompter = Prompter(description, Vocabulary.load(description.directory))
        self.tokenizer = self._prompter.tokenizer
        pooling = [
            name for name, entry in description.weights.index.items() if entry.role == Role.POOLING.value
        ]
        self._pooling_weights = {name: description.weights.read(name) for name in pooling}
        self._start(self._open())

    def answer(self, arguments: Arguments) -> Reply:
        """Waits for the reply. A caller that is alone runs the steps itself."""
        handler, events = self._handler_for(arguments), _Events()
        scheduler, is_large = self._own_scheduler(), handler.rows > _ROWS_AT_ONCE
        request = _request(handler, events.put, None, events.put if is_large else None)
        try:
            self._feed(scheduler, request, handler, lends_thread=not is_large)
            return _collect(handler, events)
        finally:
            scheduler.cancel(request)  # After Ctrl-C.

    def submit(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        *,
        deadline: float | None = None,
        listener: Listener | None = None,
        options: Mapping[str, Any] | None = None,
        only: Collection[str] | None = None,
        row_errors: bool = False,
    ) -> "Future[Reply]":
        from concurrent.futures import Future

        handler = self._handler_for(Arguments(signature, inputs, options, only, row_errors, True, listener))
        scheduler, events = self._own_scheduler(), _Events()
        # It stays pending to the end, since a future that is marked as running cannot be cancelled.
        future: Future[Reply] = Future()
        resolve = functools.partial(self._resolve, future, handler, events)

        def finish(error: Exception | None) -> None:
            events.put(error)
            resolve()

        is_large = handler.rows > _ROWS_AT_ONCE
        request = _request(
            handler, events.put if is_large else finish, deadline, events.put if is_large else None
        )
        future.add_done_callback(lambda _: scheduler.cancel(request))
        self._feed(scheduler, request, handler)
        if is_large:
            threading.Thread(target=resolve, name="t5 replies").start()
        return future

    def activity(self) -> Activity:
        return self._own_scheduler().activity()

    def close(self) -> None:
        scheduler, was_closed = self._own_scheduler(), self._is_closed
        self._is_closed = True
        if scheduler.close() and not was_closed:
            self._backend.close()

    def _handler_for(self, arguments: Arguments) -> Handler[Any]:
        if self._is_closed:
            raise RuntimeError(CLOSED)
        check_request(self.signatures, arguments.signature, arguments.inputs)
        return handler_for(arguments, self._prompter)

    def _feed(
        self, scheduler: Scheduler, request: Request, handler: Handler[Any], lends_thread: bool = False
    ) -> None:
        order, size = handler.order(), max(_ROWS_AT_ONCE, self._limits.slots)
        last = max(len(order) - 1, 0) // size * size
        try:
            for first in range(0, last, size):
                if not request.is_over:
                    scheduler.submit(request, handler.tasks(order[first : first + size]), is_last=False)
            tasks = handler.tasks(order[last:])
            handler.check_size()
        except BaseException:
            scheduler.withdraw(request)
            raise
        scheduler.submit(request, tasks, lends_thread=lends_thread)

    def _resolve(self, future: "Future[Reply]", handler: Handler[Any], events: _Events) -> None:
        from concurrent.futures import InvalidStateError

        with contextlib.suppress(InvalidStateError):  # It was cancelled.
            try:
                reply = _collect(handler, events)
            except Exception as error:
                if self._is_closed:
                    future.cancel()
                future.set_exception(error)
            else:
                future.set_result(reply)

    def _start(self, backend: Backend) -> None:
        prompter = self._prompter
        architecture = prompter.architecture
        decoder = Decoder(backend, prompter.special, self.policy, architecture.vocab_size, self._clock)
        pool = functools.partial(architecture.pooling.apply, weights=self._pooling_weights)

        def new_batch(kind: str) -> Batch:
            if kind == EMBEDDING:
                return EmbeddingBatch(backend, pool)
            return ForcingBatch(backend) if kind == FORCING else SearchBatch(decoder)

        self._backend, self.backend = backend, backend.name
        self.instruction_set = backend.instruction_set
        self.instruction_set_note = backend.instruction_set_note
        self._limits = Limits(self._slots or backend.batch_rows, backend.capacity, backend.lanes_for)
        self._scheduler, self._process = Scheduler(new_batch, self._limits, self._clock), os.getpid()

    def _own_scheduler(self) -> Scheduler:
        """A fork copies no threads. If it caught one in the middle of a call, the back end is opened anew."""
        if self._process != os.getpid():
            self._inherited = self._scheduler
            self._start(self._backend if self._inherited.is_idle or self._is_closed else self._open())
        return self._scheduler


def _request(
    handler: Handler[Any],
    finish: Callable[[Exception | None], None],
    deadline: float | None,
    progress: Callable[[list[Task]], None] | None,
) -> Request:
    return Request(finish, deadline, _ROW_FAULTS if handler.arguments.row_errors else (), progress)


def _collect(handler: Handler[Any], events: _Events) -> Reply:
    while isinstance(event := events.get(), list):
        handler.digest(event)
    if event:
        raise handler.blame(event)
    return handler.reply()
