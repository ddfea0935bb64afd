"""An ONNX export behind the same methods and signatures as a SavedModel."""

import os
import queue
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .decoding.options import OptionError
from .handlers import Arguments
from .interface import DOES_NOT_GENERATE, LoadedExport, Text
from .scheduling.service import OnnxService
from .service import Reply


class OnnxT5(LoadedExport):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        *,
        backend: str = "auto",
        device: str = "cpu",
        dtype: str = "float32",
    ) -> None:
        """All calls share the `threads`, by default every core. `providers` are ONNX Runtime's."""
        self.service = service = OnnxService(
            directory, threads, providers, backend=backend, device=device, dtype=dtype
        )
        self.policy, self.signatures = service.policy, service.signatures
        self.backend, self.tokenizer = service.backend, service.tokenizer
        self.instruction_set = service.instruction_set
        self.instruction_set_note = service.instruction_set_note

    def answer(self, signature: str, inputs: Mapping[str, Any], **settings: Any) -> Reply:
        return self.service.answer(Arguments(signature, inputs, **settings))

    def stream(self, text: Text, **options: Any) -> Iterator[str]:
        """Yields the output in pieces, and stops decoding when it is closed. A beam search yields once."""
        if "generate" not in self.signatures:
            raise OptionError(DOES_NOT_GENERATE)
        chosen = self.service.policy.options(options)
        if chosen.beam_size > 1 or chosen.n_best > 1 or self.service.policy.choices:
            yield from self.predict([text], **options)
            return
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        future = self.service.submit(
            "serving_default",
            {"inputs": [text]},
            options=options,
            only=(),
            listener=lambda _, token: pieces.put(token.text),
        )
        future.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from filter(None, iter(pieces.get, None))
            future.result()
        finally:
            future.cancel()
