"""The requests that every contender answers."""

import dataclasses
import itertools

from t5_export.quantization import calibration_text
from t5_export.system import text_lines
from t5_export.verification import prompts
from tools.benchmarking.contenders import BATCH_SIZE, REPORT_LENGTH

TRANSLATE, SUMMARIZE = "translate English to German: ", "summarize: "
_DOCUMENT_LINES = 20


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: list[list[str]]
    beam_size: int | None = 1  # None is the checkpoint's own settings.
    job: str = "in_turn"  # A method of `worker.Jobs`.


def read_lines(path: str) -> list[str]:
    with text_lines.open_lines(path) as lines:
        return list(lines)


def build(text_file: str | None, document_ids: str | None, file_rows: int) -> dict[str, Workload]:
    if text_file:
        lines = read_lines(text_file)
    else:
        pairs = prompts.MORE_PAIRS + calibration_text.PAIRS
        lines = [text.partition(": ")[2] for text, _ in pairs if text.startswith("translate")]
    ids = read_lines(document_ids) if document_ids else [str(n // _DOCUMENT_LINES) for n in range(len(lines))]
    groups = itertools.groupby(zip(ids, lines, strict=True), key=lambda pair: pair[0])
    documents = [" ".join(line for _, line in group) for _, group in groups]
    sentences = [TRANSLATE + line for line in lines if line.strip()]
    short = [[sentence] for sentence in _spread(sentences, 8)]
    mixed = _spread(sentences, 2 * BATCH_SIZE)
    long = [[SUMMARIZE + document] for document in _spread(documents, 4)]
    traffic = [[sentence] for sentence in _spread(sentences, 128)]
    words = itertools.islice(itertools.cycle(" ".join(lines).split()), REPORT_LENGTH)  # It will be cut.
    return {
        "short": Workload(short),
        "long": Workload(long),
        "batch": Workload([mixed[:BATCH_SIZE], mixed[BATCH_SIZE:]]),
        "beam": Workload(short, beam_size=4),
        "file": Workload([_spread(sentences, file_rows)]),
        "file_beams": Workload([_spread(sentences, file_rows // 2)], beam_size=4),
        "load": Workload(traffic, job="from_many_clients"),
        "models": Workload(traffic, job="on_several_models"),
        "servers": Workload(traffic, job="on_several_servers"),
        "report": Workload([[" ".join(words)]]),
        "summary": Workload([[document] for document in _spread(documents, 3)], beam_size=None),
        "embed": Workload([_spread([line for line in lines if line.strip()], 64)], job="embed"),
        "rank": Workload(long, job="rank"),
        "score": Workload(long, job="score"),
        "alone": Workload(short, job="served_alone"),
        "beside": Workload(short, job="served_beside_a_heavy_request"),
        "after": Workload(short, job="served_after_a_heavy_request"),
    }


def _spread(items: list[str], count: int) -> list[str]:
    """Evenly spaced over the text, so that nobody picks the samples."""
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]
