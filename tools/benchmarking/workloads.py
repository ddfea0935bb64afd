"""The requests that every contender answers."""

import dataclasses
import itertools

from t5_export.quantization import calibration_text
from t5_export.system import text_lines
from t5_export.verification import prompts

TRANSLATE = "translate English to German: "
MAX_INPUT_LENGTH, MAX_DECODE_LENGTH = 512, 128
BATCH_SIZE = 16
_DOCUMENT_LINES = 20


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: list[list[str]]
    beam_size: int = 1


def read_lines(path: str) -> list[str]:
    with text_lines.open_lines(path) as lines:
        return list(lines)


def build(text_file: str | None, document_ids: str | None) -> dict[str, Workload]:
    if text_file:
        lines = read_lines(text_file)
    else:
        pairs = prompts.MORE_PAIRS + calibration_text.PAIRS
        lines = [text.partition(": ")[2] for text, _ in pairs if text.startswith("translate")]
    ids = read_lines(document_ids) if document_ids else [str(n // _DOCUMENT_LINES) for n in range(len(lines))]
    groups = itertools.groupby(zip(ids, lines, strict=True), key=lambda pair: pair[0])
    documents = ["summarize: " + " ".join(line for _, line in group) for _, group in groups]
    sentences = [TRANSLATE + line for line in lines if line.strip()]
    short = [[sentence] for sentence in _spread(sentences, 8)]
    mixed = _spread(sentences, 2 * BATCH_SIZE)
    return {
        "short": Workload(short),
        "long": Workload([[document] for document in _spread(documents, 4)]),
        "batch": Workload([mixed[:BATCH_SIZE], mixed[BATCH_SIZE:]]),
        "beam": Workload(short, beam_size=4),
        "file": Workload([_spread(sentences, 512)]),
    }


def _spread(items: list[str], count: int) -> list[str]:
    """Evenly spaced over the text, so that nobody picks the samples."""
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]
