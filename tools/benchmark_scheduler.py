"""How many tokens a second the scheduler and the searches can move, over a back end that does no arithmetic.

    python tools/benchmark_scheduler.py [--rows=512]

Outputs have 10 to 50 tokens, as sentences do, so with many rows one ends at every step and no call runs two.
"""

import argparse
import queue
import time

import numpy as np

from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.backends.seam import Backend, Choices, Forced, Rows
from t5_export.runtime.decoding.search import SearchBatch, SearchContext
from t5_export.runtime.decoding.tasks import Search, SearchParams
from t5_export.runtime.scheduling.scheduler import Limits, Scheduler
from t5_export.runtime.scheduling.submissions import Submission
from t5_export.runtime.text.vocabulary import SpecialTokens

_VOCABULARY, _END = 32128, 1
_SEARCHES = {
    "greedy": Options(),
    "sampling": Options(temperature=1, top_p=0.9, seed=0),
    "no repeated trigram": Options(no_repeat_ngram_size=3),
    "4 beams": Options(beam_size=4, early_stopping=1),
}


class Idle(Backend):
    """Each output is as long as its input, which is also its handle."""

    name, capacity = "idle", 2**30

    def __init__(self, rows: int) -> None:
        self.batch_rows = rows

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return lengths

    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        left, candidates = rows.handles - rows.lengths, int(rows.candidates[0])
        width = candidates or max(min(steps, int(left.min())), 1)
        ids = (rows.lengths[:, None] + np.arange(2, width + 2, dtype=np.int32)) % _VOCABULARY
        scores = np.zeros(ids.shape, np.float32) - np.arange(width, dtype=np.float32)
        if candidates:
            ids[left <= 1, 0] = _END
        else:
            ids[left <= width, -1] = _END
        return Choices(ids, scores, np.full(len(ids), width, np.int32))

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        raise NotImplementedError

    def release(self, handles: np.ndarray) -> None:
        pass


def measure(options: Options, rows: int, inputs: list[list[int]], at_once: int) -> tuple[int, float]:
    """The tokens of the best outputs, and the CPU seconds. Each request has `at_once` inputs."""
    backend, policy, params = Idle(rows), Policy(), SearchParams(options, 0, is_scored=False)
    context = SearchContext(backend, SpecialTokens(), policy, _VOCABULARY)
    scheduler = Scheduler(lambda _: SearchBatch(context), Limits(rows, backend.capacity, backend.lanes_for))
    ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    tokens, began = 0, time.process_time()
    for first in range(0, len(inputs), at_once):
        tasks = [Search(ids, params, policy) for ids in inputs[first : first + at_once]]
        scheduler.submit(Submission(ended.put), tasks, lends_thread=True)
        if error := ended.get():
            raise error
        tokens += sum(len(task.hypotheses[0].ids) for task in tasks)
    return tokens, time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=512, help="decoder rows that share a step")
    rows = parser.parse_args().rows
    inputs = [[5] * length for length in np.random.default_rng(0).integers(10, 51, 10_000)]
    print(f"| search | tokens a second at {rows} rows | microseconds for one sentence alone |\n|---|---|---|")
    for name, options in _SEARCHES.items():
        tokens, seconds = min(
            (measure(options, rows, inputs, len(inputs)) for _ in range(3)), key=lambda x: x[1]
        )
        alone = measure(options, rows, inputs[:200], 1)[1] / 200
        print(f"| {name} | {tokens / seconds:,.0f} | {alone * 1e6:,.0f} |")


if __name__ == "__main__":
    main()
