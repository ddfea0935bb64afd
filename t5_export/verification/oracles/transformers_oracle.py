"""Asks transformers itself, which reads the checkpoint's files with none of this package's readers."""

import dataclasses
import importlib.util
import os
import tempfile
from typing import Any

from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.api.options import Policy
from t5_export.runtime.description.architecture import Feature
from t5_export.system import packages
from t5_export.verification.oracles.question import Answers, Question

_OLDEST = {"transformers": (4, 56), "torch": (2, 6)}


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _OLDEST))


def outdated(model: Seq2SeqModel) -> str:
    """What is installed but too old to be asked, or nothing."""
    is_t5gemma_2 = Feature.MERGED_ATTENTION in model.architecture.features()
    needed = _OLDEST | ({"transformers": (5, 0)} if is_t5gemma_2 else {})
    return " and ".join(
        f"{name} {oldest[0]}.{oldest[1]} or later, not {packages.version(name)}"
        for name, oldest in needed.items()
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

    asker = transformers_asking.TransformersAsker(model)
    answers = asker.answers(question)
    homes = [home for home in (model.source.weights, model.source.directory) if home and os.path.isdir(home)]
    if not any(os.path.exists(os.path.join(home, "modules.json")) for home in homes):
        return answers
    if not packages.version("sentence-transformers"):
        caveat = (
            "Only the encoder is checked independently: sentence-transformers would check its modules too."
        )
        return dataclasses.replace(answers, caveat=caveat, is_independent=False)
    return _with_sentence_vectors(answers, _sentence_encoder(homes, asker.network), model, question)


def _sentence_encoder(homes: list[str], network: Any) -> Any:
    """Each file is the first home's that has it, and the modules run after `network`.

    An adapter's base may not be where the adapter says, so sentence-transformers is not left to find it.
    """
    import sentence_transformers
    import torch

    with tempfile.TemporaryDirectory() as directory:
        found = {name: os.path.join(home, name) for home in reversed(homes) for name in os.listdir(home)}
        for name in (name for name in found if not name.startswith("adapter_")):
            os.symlink(os.path.abspath(found[name]), os.path.join(directory, name))
        encoder = sentence_transformers.SentenceTransformer(
            directory, device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}
        )
    encoder[0].auto_model.encoder = network.get_encoder()
    return encoder


def _with_sentence_vectors(
    answers: Answers, encoder: Any, model: Seq2SeqModel, question: Question
) -> Answers:
    import sentence_transformers

    if "truncate_dim" in model.declined_settings:
        encoder.truncate_dim = None
    if model.chosen.max_input_length or encoder.max_seq_length > MAX_LENGTH:
        encoder.max_seq_length = model.chosen.max_input_length or Policy.max_input_length
    texts = [prompt.text for prompt in question.prompts]
    vectors = encoder.encode(texts, prompt=model.chosen.prefix, show_progress_bar=False)
    rows = [dataclasses.replace(row, embedding=x) for row, x in zip(answers.rows, vectors, strict=True)]
    oracle = f"{answers.oracle} and sentence-transformers {sentence_transformers.__version__}"
    return dataclasses.replace(answers, oracle=oracle, rows=rows)
