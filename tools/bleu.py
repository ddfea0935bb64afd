"""Reports sacreBLEU for any export, or for a peer of the benchmark, on any parallel text.

python tools/bleu.py exports/t5 --source=en.txt --reference=de.txt --beam_size=4
python tools/bleu.py transformers --model=google-t5/t5-small --source=en.txt --reference=de.txt
"""

import argparse
import os
import sys
from pathlib import Path

import sacrebleu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.benchmarking import workloads  # noqa: E402
from tools.benchmarking.contenders import CONTENDERS  # noqa: E402
from tools.benchmarking.worker import Worker, prepared  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("system", help=f"an export's directory, or one of {', '.join(CONTENDERS)}")
    parser.add_argument("--source", required=True, help="one sentence a line")
    parser.add_argument("--reference", required=True, help="their translations, line by line")
    parser.add_argument("--prefix", default=workloads.TRANSLATE)
    parser.add_argument("--beam_size", type=int, default=1)
    parser.add_argument("--model", default="google-t5/t5-small", help="for a contender")
    parser.add_argument("--work_dir", default="exports/benchmark", help="for a contender")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--output_file", help="keeps the translations")
    parser.add_argument("--same_as", help="another run's --output_file, to count the identical lines")
    given = parser.parse_args()

    sources, references = workloads.read_lines(given.source), workloads.read_lines(given.reference)
    if len(sources) != len(references):
        parser.error(f"--source has {len(sources)} lines and --reference has {len(references)}")
    if os.path.isdir(given.system):
        name, directory = "saved-model", given.system  # Its loader takes any export.
    elif given.system in CONTENDERS:
        name, directory = given.system, prepared(given.system, given.model, given.work_dir)
    else:
        parser.error(f"{given.system} is neither a directory nor a contender")
    with Worker(name, directory, given.threads) as worker:
        _, outputs = worker.ask([[given.prefix + line for line in sources]], given.beam_size)
    metric = sacrebleu.BLEU()
    score = metric.corpus_score(outputs, [references]).score
    print(f"BLEU {score:.2f} on {len(outputs)} lines ({metric.get_signature()})")
    if given.output_file:
        Path(given.output_file).write_text("".join(f"{line}\n" for line in outputs), "utf-8")
    if given.same_as:
        same = sum(a == b for a, b in zip(outputs, workloads.read_lines(given.same_as), strict=True))
        print(f"{same} of {len(outputs)} lines are those of {given.same_as}")


if __name__ == "__main__":
    main()
