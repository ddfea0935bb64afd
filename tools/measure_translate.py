"""Measures `translate` on NTREX-128's English and German, against `predict` on its single sentences.

usage: python -m tools.measure_translate EXPORT NTREX_DIRECTORY [--documents=N] [--threads=N] [--runs=N]
"""

import argparse
import collections
import itertools
import pathlib
import random
import re
import time
from collections.abc import Callable
from typing import Any

import sacrebleu

import t5_export

PREFIX = "translate English to German: "
PLACEHOLDERS = ("{name}", "%s", "%1$d", "{{count}}")
SENTENCES_WITH_PLACEHOLDERS = 100


def timed(run: Callable[[], list[Any]], runs: int) -> tuple[list[Any], float, float]:
    """The result, and the least time on the clock and on the CPU."""
    walls, cpus = [], []
    for _ in range(runs):
        wall, cpu = time.perf_counter(), time.process_time()
        result = run()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return result, min(walls), min(cpus)


def bleu(outputs: list[str], references: list[str]) -> float:
    return sacrebleu.corpus_bleu(outputs, [references]).score


def with_placeholders(english: list[str], german: list[str]) -> list[tuple[str, str, str, dict[str, str]]]:
    """Sentences in which up to two names or numbers, the same in both languages, give way to placeholders."""
    found = []
    for source, reference in zip(english, german, strict=True):
        words = re.findall(r"(?<= )(?:[A-Z][a-z]{3,}|[0-9]{2,})(?=[ ,.])", source)
        shared = [word for word in words if source.count(word) == reference.count(word) == 1]
        if shared:
            found.append((source, reference, shared[:2]))
    chooser, cases = random.Random(0), []
    for source, reference, shared in chooser.sample(found, SENTENCES_WITH_PLACEHOLDERS):
        values, template = dict(zip(chooser.sample(PLACEHOLDERS, 2), shared, strict=False)), source
        for placeholder, word in values.items():
            template = template.replace(word, placeholder)
        cases.append((source, reference, template, values))
    return cases


def with_bold_words(sentence: str, chooser: random.Random) -> str:
    """One or two neighbouring words, in tags."""
    words = list(
        re.finditer(
            r"\b[A-Za-z]{4,}(?: [A-Za-z]+)?\b" if chooser.random() < 0.5 else r"\b[A-Za-z]{4,}\b", sentence
        )
    )
    word = chooser.choice(words)
    return f"{sentence[: word.start()]}<b>{word[0]}</b>{sentence[word.end() :]}"


def filled(template: str, values: dict[str, str]) -> str:
    for placeholder, word in values.items():
        assert template.count(placeholder) == 1, template
        template = template.replace(placeholder, word)
    return template


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("ntrex", type=pathlib.Path)
    parser.add_argument("--documents", type=int, help="Use only the first so many.")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    english, german, names = (
        (flags.ntrex / name).read_text("utf-8").rstrip("\n").split("\n")
        for name in ("newstest2019-src.eng.txt", "newstest2019-ref.deu.txt", "DOCUMENT_IDS.tsv")
    )
    lines = [list(group) for _, group in itertools.groupby(range(len(english)), names.__getitem__)]
    lines = lines[: flags.documents]

    def paragraphs(sentences: list[str]) -> list[str]:
        return [" ".join(sentences[i] for i in document) for document in lines]

    model = t5_export.load(flags.export, threads=flags.threads)
    model.translate(["Good morning."], prefix=PREFIX)
    prompts = [PREFIX + english[i] for document in lines for i in document]
    sentences, *by_sentence = timed(lambda: model.predict(prompts), flags.runs)
    articles = paragraphs(english)
    found, *by_document = timed(lambda: model.translate(articles, prefix=PREFIX, details=True), flags.runs)
    whole = [document["text"] for document in found]
    print(
        f"{len(lines)} documents, {len(prompts)} sentences, back end {model.backend}; BLEU is over documents"
    )
    for name, outputs, (wall, cpu) in (
        ("predict", paragraphs(sentences), by_sentence),
        ("translate", whole, by_document),
    ):
        print(f"{name:<10} BLEU {bleu(outputs, paragraphs(german)):.2f}  {wall:.2f} s  {cpu:.2f} s of CPU")
    wall, cpu = (ours / theirs for ours, theirs in zip(by_sentence, by_document, strict=True))
    print(f"translate's speed: {wall:.0%} of predict's by the clock, and {cpu:.0%} by CPU time")
    reasons = collections.Counter(doubt["reason"] for document in found for doubt in document["doubts"])
    print(f"{reasons.total()} doubts, {reasons.total() / len(prompts):.1%} of the sentences: {dict(reasons)}")

    sources, references, templates, values = map(list, zip(*with_placeholders(english, german), strict=True))
    outputs = list(map(filled, model.translate(templates, prefix=PREFIX), values))
    chooser = random.Random(0)
    tagged = model.translate([with_bold_words(source, chooser) for source in sources], prefix=PREFIX)
    untagged = [re.sub("</?b>", "", text) for text in tagged]
    plain = model.translate(sources, prefix=PREFIX)
    for name, texts in (("plain", plain), ("with placeholders", outputs), ("with bold words", untagged)):
        print(f"{len(sources)} sentences, {name}: BLEU {bleu(texts, references):.2f}")
    print(f"With bold words, {sum(map(str.__eq__, untagged, plain))} have the plain sentence's very text.")


if __name__ == "__main__":
    main()
