"""Asks transformers itself, which reads the checkpoint's files with none of this package's readers."""

import dataclasses
import importlib.util
import os

from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.api.options import Policy
from t5_export.system import packages
from t5_export.verification.oracles.question import Answers, Question

_OLDEST = {"transformers": (4, 56), "torch": (2, 6)}


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _OLDEST))


def outdated() -> str:
    """What is installed but too old to be asked, or nothing."""
    return " and ".join(
        f"{name} {oldest[0]}.{oldest[1]} or later, not {packages.version(name)}"
        for name, oldest in _OLDEST.items()
        if () < packages.release(name) < oldest
    )


def is_usable(model: Seq2SeqModel) -> bool:
    source = model.source
    is_adapted = bool(source.weights) and os.path.exists(
        os.path.join(source.weights or "", "adapter_config.json")
    )
    has_libraries = is_installed() and (not is_adapted or bool(packages.version("peft")))
    return source.kind == "huggingface" and has_libraries


def answer(model: Seq2SeqModel, question: Question) -> Answers:
    from t5_export.verification.oracles import transformers_asking

    answers = transformers_asking.Asker(model).answers(question)
    if not os.path.exists(os.path.join(model.source.directory, "modules.json")):
        return answers
    if model.source.weights or not packages.version("sentence-transformers"):
        caveat = (
            "Only the encoder is checked independently: sentence-transformers would check its modules too."
        )
        return dataclasses.replace(answers, caveat=caveat, is_independent=False)
    return _with_sentence_vectors(answers, model, question)


def _with_sentence_vectors(answers: Answers, model: Seq2SeqModel, question: Question) -> Answers:
    import sentence_transformers
    import torch

    encoder = sentence_transformers.SentenceTransformer(
        model.source.directory, device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}
    )
    if "truncate_dim" in model.declined_settings:
        encoder.truncate_dim = None
    if model.chosen.max_input_length or encoder.max_seq_length > MAX_LENGTH:
        encoder.max_seq_length = model.chosen.max_input_length or Policy.max_input_length
    texts = [prompt.text for prompt in question.prompts]
    vectors = encoder.encode(texts, prompt=model.chosen.prefix, show_progress_bar=False)
    rows = [dataclasses.replace(row, embedding=x) for row, x in zip(answers.rows, vectors, strict=True)]
    oracle = f"{answers.oracle} and sentence-transformers {sentence_transformers.__version__}"
    return dataclasses.replace(answers, oracle=oracle, rows=rows)
