"""The real Mesh-TF and seqio as the oracle, in float32."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5_export.mesh_tf import patches
from t5_export.mesh_tf.decoding_support import beyond_mesh
from t5_export.models.text import Seq2SeqModel, TextModel
from t5_export.runtime.api.options import Options
from t5_export.runtime.text.tokenizer import bytes_read
from t5_export.verification.oracles.question import Answer, Answers, Question

_ROWS_AT_ONCE = 8
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # As transformers cleans up.


def memory_needed(model: TextModel) -> int:
    """Mesh-TF holds each weight as stored and again in float32, and transposes some as it runs."""
    return int(2.25 * 4 * model.parameter_count) + 2 * 10**9


def answer(model: TextModel, question: Question) -> Answers:
    patches.apply()
    from t5_export.mesh_tf import mesh_model
    from t5_export.mesh_tf.mesh_session import MeshSession

    recipe, policy = model.mesh, model.policy
    assert recipe
    built, vocabulary = mesh_model.load(model), mesh_model.vocabulary(recipe)

    def ids_of(text: str, length: int, ends: bool = True) -> list[int]:
        ids = vocabulary.encode(text.encode(errors="replace")[: bytes_read(length)].decode(errors="replace"))
        return [*ids[: length - 1], vocabulary.eos_id] if ends else list(ids[:length])

    def text_of(ids: list[int]) -> str:
        text = vocabulary.decode(ids)
        for spaced in _SPACED if policy.clean_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    inputs = [
        ids_of(x.prefixed, policy.max_input_length, mesh_model.ends_inputs(recipe)) for x in question.prompts
    ]
    rows = [Answer(ids) for ids in inputs]
    # Padding changes nothing in a plain T5. In other models it may, so they get the export's length.
    is_plain = isinstance(model, Seq2SeqModel)
    input_length = max(map(len, inputs)) if is_plain else policy.max_input_length
    batch_size = _even_batch_size(len(inputs))
    options = None if question.options is None or beyond_mesh(model, question.options) else question.options
    is_asked_in_full = is_plain and question.greedy_length > 0

    with mesh_model.explained(model):
        session = MeshSession(built, input_length)
        if options:
            search = session.decoder(1 if options.beam_size > 1 else batch_size, options, policy)
        if is_asked_in_full:
            targets = [ids_of(prompt.target, policy.decode_length_limit) for prompt in question.prompts]
            greedy = session.decoder(batch_size, Options(max_decode_length=question.greedy_length), policy)
            force = session.forcer(batch_size, max(question.greedy_length, *map(len, targets)))
        session.start(recipe.checkpoint)

    if is_asked_in_full:
        greedy_ids = [_until_end(ids, vocabulary.eos_id) for ids in greedy(inputs)["ids"]]
        forced, own = force(inputs, targets), force(inputs, greedy_ids)
        for index, (row, target, ids) in enumerate(zip(rows, targets, greedy_ids, strict=True)):
            rows[index] = dataclasses.replace(
                row,
                embedding=forced["embedding"][index],
                target_ids=target,
                target_log_probs=forced["log_probs"][index, : len(target)].tolist(),
                target_top_ids=forced["top_ids"][index, : len(target)].tolist(),
                greedy_ids=ids,
                greedy_top_ids=ids,
                greedy_text=text_of(ids),
                greedy_log_probs=own["log_probs"][index, : len(ids)].tolist(),
                greedy_margins=own["margins"][index, : len(ids)].tolist(),
            )
    if options:
        texts = [text_of(_until_end(ids, vocabulary.eos_id)) for ids in search(inputs)["ids"]]
        rows = [dataclasses.replace(row, searched_text=text) for row, text in zip(rows, texts, strict=True)]
    return Answers(f"Mesh-TF {importlib.metadata.version('mesh-tensorflow')}", rows)


def _even_batch_size(count: int) -> int:
    """Mesh-TF's batch is fixed, so a last one that is nearly empty costs as much as a full one."""
    batches = -(-count // _ROWS_AT_ONCE)
    return -(-count // batches)


def _until_end(ids: np.ndarray | Sequence[Any], end: int) -> list[int]:
    found = [int(token) for token in ids]
    return found[: found.index(end) + 1] if end in found else found
