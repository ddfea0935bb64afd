"""Fine-tunes a tiny Hugging Face T5 as a classifier, exports it, measures int8, serves it and calls it.

    pip install '.[torch]'
    python examples/fine_tune_and_serve.py WORK_DIR

It downloads nothing. To start from a published T5, load that and its tokenizer in `untrained_model`.
"""

import csv
import itertools
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import sentencepiece
import torch
import transformers

import t5_export

COMMAND = [sys.executable, "-m", "t5_export.main"]
PREFIX = "review: "
WORDS = {
    "positive": ["wonderful", "funny", "warm", "clever", "moving"],
    "negative": ["dull", "slow", "clumsy", "tiresome", "flat"],
}
THINGS = ["film", "book", "play", "story", "ending", "cast"]
FORMS = ["the {thing} is {word}", "what a {word} {thing}", "I found the {thing} rather {word}"]


def labelled_reviews() -> list[tuple[str, str]]:
    reviews = [
        (form.format(thing=thing, word=word), label)
        for label, words in WORDS.items()
        for form, thing, word in itertools.product(FORMS, THINGS, words)
    ]
    random.Random(0).shuffle(reviews)
    return reviews


def untrained_model(texts: list[str], directory: Path):
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "spiece.model", "wb") as stream:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        size = {"vocab_size": 200, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=stream, minloglevel=2, **ids, **size
        )
    tokenizer = transformers.T5TokenizerFast.from_pretrained(directory, legacy=True)
    settings = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "num_layers": 1, "dropout_rate": 0}
    config = transformers.T5Config(len(tokenizer), decoder_start_token_id=tokenizer.pad_token_id, **settings)
    return transformers.T5ForConditionalGeneration(config), tokenizer


def fine_tune(reviews: list[tuple[str, str]], directory: Path) -> None:
    torch.manual_seed(0)
    texts, labels = [PREFIX + text for text, _ in reviews], [label for _, label in reviews]
    model, tokenizer = untrained_model(texts + labels, directory)
    batch = tokenizer(texts, text_target=labels, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100  # The loss leaves these out.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def export(checkpoint: Path, directory: Path, quantize: str) -> str:
    # With choices, the export can answer nothing but a label, and gives each one's probability.
    result = t5_export.export(
        checkpoint, directory, target="onnx", quantize=quantize, prefix=PREFIX, choices=list(WORDS)
    )
    print(result)
    return result.path


def evaluate(exports: list[str], reviews: list[tuple[str, str]], table: Path) -> None:
    """Fails if int8 is more than two points less accurate than float32."""
    with open(table, "w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *reviews])
    flags = [f"--input_file={table}", "--column=text", "--reference_column=label", "--metric=accuracy"]
    subprocess.run([*COMMAND, "evaluate", *exports, *flags, "--max_drop=2"], check=True)


def serve_and_call(path: str, texts: list[str]) -> list[dict]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/models/reviews:predict",
        json.dumps({"instances": texts}).encode(),
        {"Content-Type": "application/json"},
    )
    with subprocess.Popen([*COMMAND, "serve", path, f"--port={port}"]) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.2)
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)["predictions"]
        finally:
            server.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def main(work: Path) -> None:
    reviews = labelled_reviews()
    training, held_out = reviews[:140], reviews[140:]
    fine_tune(training, work / "checkpoint")
    exact = export(work / "checkpoint", work / "float32", quantize="none")
    small = export(work / "checkpoint", work / "int8", quantize="int8")
    evaluate([exact, small], held_out, work / "held_out.csv")
    texts = ["what a clever ending", "the cast is dull"]
    for text, answer in zip(texts, serve_and_call(small, texts), strict=True):
        print(f"{text}: {answer['outputs']} ({max(answer['probabilities']):.0%})")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
