"""An ONNX export behind the same signatures as a SavedModel."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..interface import Arrays, LoadedExport, Text
from ..options import MAX_ROWS, NO_SCORE, TOO_MANY_ROWS, OptionError, Options
from ..tokenizer import PAD_ID, Tokenizer, Vocabulary
from . import beam_search, controls, search
from .config import Config, signatures_of
from .engine import Decoder, Engine, padded
from .scheduling import Scheduler
from .search import Hypothesis

Ids = list[int]


class OnnxT5(LoadedExport):
    def __init__(
        self, directory: str, threads: int | None = None, providers: Sequence[Any] | None = None
    ) -> None:
        """`threads` is for each call, all cores by default. `providers` go to ONNX Runtime as they are."""
        self._config = Config.load(directory)
        self.policy = self._config.policy
        self.signatures = signatures_of(directory)
        self._tokenizer = Tokenizer(Vocabulary.load(directory))
        self._scheduler = Scheduler(directory, self._config, threads, providers)

    def stream(self, text: Text, **options: Any) -> Iterator[str]:
        """Yields the output in pieces, and stops decoding when it is closed. A beam search yields once."""
        if "generate" not in self.signatures:
            raise OptionError("this export does not generate text: call embed()")
        chosen = self.policy.options(options)
        if chosen.beam_size > 1 or chosen.n_best > 1:
            yield from self.predict([text], **options)
            return
        inputs, _ = self._tokenized([text])
        (sampler,) = search.samplers_for(inputs[0], chosen, is_scored=False)
        sent, engine = 0, self._scheduler.engine
        for _ in search.run(engine, engine.encode(inputs).memory, [sampler]):
            so_far = self._tokenizer.decode(sampler.found.ids[1:])
            if not sampler.is_done:
                so_far = so_far.rstrip("\ufffd")  # The rest of a character's bytes may follow.
            if len(so_far) > sent:
                yield so_far[sent:]
                sent = len(so_far)

    def _run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays:
        columns = {name: _texts(name, values) for name, values in inputs.items()}
        for name, column in columns.items():
            if len(column) != len(columns["inputs"]):
                raise OptionError(f"{name} must have one entry for each of inputs")
        if signature == "generate":
            return self._generate(
                columns["inputs"], [self.policy.options(_as_str(x)) for x in columns["options"]]
            )
        ids, _ = self._tokenized(columns["inputs"])
        if signature == "score":
            return self._score(ids, columns["targets"])
        if "embeddings" in self.signatures[signature].outputs:
            return self._embed(ids)
        found = self._search(ids, [self.policy.defaults] * len(ids), is_scored=False)
        return {"inputs": self._decoded(ids), "outputs": self._decoded([row[0].ids[1:] for row in found])}

    def _tokenized(self, texts: Sequence[Text]) -> tuple[list[Ids], list[bool]]:
        prefix, limit = self.policy.prefix.encode(), self.policy.max_input_length
        encoded = (text.encode(errors="replace") if isinstance(text, str) else text for text in texts)
        pairs = [self._tokenizer.encode(prefix + text, limit) for text in encoded]
        return [ids for ids, _ in pairs], [was_cut for _, was_cut in pairs]

    def _decoded(self, sequences: Sequence[Ids]) -> np.ndarray:
        return np.array([self._tokenizer.decode(ids).encode() for ids in sequences], object)

    def _generate(self, texts: list[Text], options: list[Options]) -> Arrays:
        inputs, truncated = self._tokenized(texts)
        found = self._search(inputs, options, is_scored=True)
        shape = (len(texts), max((chosen.n_best for chosen in options), default=1))
        outputs, scores = np.full(shape, b"", object), np.full(shape, NO_SCORE, np.float32)
        for index, row in enumerate(found):
            outputs[index, : len(row)] = self._decoded([hypothesis.ids[1:] for hypothesis in row])
            scores[index, : len(row)] = [hypothesis.score for hypothesis in row]
        return {
            "outputs": outputs,
            "scores": scores,
            "input_tokens": np.array([len(ids) for ids in inputs], np.int32),
            "output_tokens": np.array([np.flatnonzero(row[0].ids).max(initial=0) for row in found], np.int32),
            "truncated": np.array(truncated, bool),
        }

    def _search(self, inputs: list[Ids], options: list[Options], is_scored: bool) -> list[list[Hypothesis]]:
        def size(row: int) -> int:
            width = max(options[row].beam_size, options[row].n_best)
            return width * self._row_bytes(len(inputs[row]), options[row].max_decode_length)

        found: list[list[Hypothesis]] = [[] for _ in inputs]

        def answer(engine: Engine, rows: list[int]) -> None:
            memory = engine.encode([inputs[row] for row in rows]).memory
            if options[rows[0]].beam_size > 1:
                searches = [beam_search.Beams(len(inputs[row]), options[row], self.policy) for row in rows]
                beam_search.run(engine, memory, searches)
                results = [beams.finished or [Hypothesis([PAD_ID], NO_SCORE)] for beams in searches]
            else:
                groups = [search.samplers_for(inputs[row], options[row], is_scored) for row in rows]
                if max(counts := [len(group) for group in groups]) > 1:
                    memory = {name: np.repeat(array, counts, axis=0) for name, array in memory.items()}
                for _ in search.run(engine, memory, list(itertools.chain(*groups))):
                    pass
                results = [sorted((s.found for s in group), key=lambda h: -h.score) for group in groups]
            for row, hypotheses in zip(rows, results, strict=True):
                found[row] = hypotheses[: options[row].n_best]

        self._scheduler.run(answer, len(inputs), size, lambda row: options[row].beam_size)
        return found

    def _score(self, inputs: list[Ids], texts: list[Text]) -> Arrays:
        targets = [self._tokenizer.encode(text, self.policy.decode_length_limit)[0] for text in texts]
        target_ids = padded(targets, np.int32)
        log_probs, top_ids = np.zeros(target_ids.shape, np.float32), np.zeros_like(target_ids)
        longest = target_ids.shape[1]
        logit_bytes = 4 * longest * self._config.vocab_size

        def answer(engine: Engine, rows: list[int]) -> None:
            decoder = Decoder(engine, engine.encode([inputs[row] for row in rows]).memory)
            logits, scales = decoder.step(padded([[PAD_ID, *targets[row][:-1]] for row in rows], np.int64))
            logits *= scales
            for row, its_logits in zip(rows, np.split(logits, len(rows)), strict=True):
                length = len(targets[row])
                real = its_logits[:length]
                log_probs[row, :length] = real[np.arange(length), targets[row]] - controls.log_sum_exp(real)
                top_ids[row, :length] = real.argmax(axis=1)

        self._scheduler.run(
            answer, len(inputs), lambda row: self._row_bytes(len(inputs[row]), longest) + logit_bytes
        )
        return {
            "scores": log_probs.sum(axis=1),
            "targets": self._decoded(targets),
            "input_ids": padded(inputs, np.int32),
            "target_ids": target_ids,
            "token_log_probs": log_probs,
            "top_ids": top_ids,
        }

    def _embed(self, inputs: list[Ids]) -> Arrays:
        embeddings = np.zeros((len(inputs), self._config.d_model), np.float32)

        def answer(engine: Engine, rows: list[int]) -> None:
            states = engine.encode([inputs[row] for row in rows]).states
            ends = np.cumsum([len(inputs[row]) for row in rows])[:-1]
            embeddings[rows] = [part.mean(axis=0) for part in np.split(states, ends)]

        self._scheduler.run(answer, len(inputs), lambda row: self._row_bytes(len(inputs[row]), 0))
        return {"embeddings": embeddings}

    def _row_bytes(self, length: int, decode_length: int) -> int:
        """Roughly the memory that one row takes: attention scores, activations and both caches."""
        config = self._config
        cached = 2 * config.decoder_layers * config.num_heads * config.head_size * (length + decode_length)
        return 4 * (3 * config.num_heads * length * length + 3 * config.d_ff * length + cached)


def _texts(name: str, values: Any) -> list[Text]:
    if isinstance(values, str | bytes) or not all(isinstance(value, str | bytes) for value in values):
        raise OptionError(f"{name} must be a list of texts")
    if len(values) > MAX_ROWS:
        raise OptionError(TOO_MANY_ROWS)
    return list(values)


def _as_str(text: Text) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")
