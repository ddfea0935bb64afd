"""Reads a signature's columns as the manual tells a client to."""

import numpy as np

from t5_export.runtime.api.signatures import call_of, columns_of

_BY_OUTPUT = ("outputs", "scores", "confidence", "output_ids", "token_log_probs", "probabilities", "labels")


def to_rows(columns):
    values = [_plain(column.tolist()) for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def without_padding(row):
    row = dict(row)
    if np.ndim(row.get("scores")):
        count = sum(score != -1e9 for score in row["scores"])
        row |= {name: row[name][:count] for name in _BY_OUTPUT if isinstance(row.get(name), list)}
    for slot, ids in enumerate(row.get("output_ids", ())):
        row["output_ids"][slot] = ids = [token for token in ids if token != -1]
        row["token_log_probs"][slot] = row["token_log_probs"][slot][: len(ids)]
    if "target_ids" in row:
        row |= {
            name: row[name][: row["target_tokens"]] for name in ("target_ids", "token_log_probs", "top_ids")
        }
        row["input_ids"] = row["input_ids"][: row["input_tokens"]]
    return row


def run(model, signature, inputs, options=None):
    """As a server would: a SavedModel's graph reads the columns itself. `options` are for every row."""
    if options is None and model.backend == "tensorflow":
        return model.session.run(signature, inputs)
    return columns_of(model, signature, inputs, model.answer(call_of(model, signature, inputs, options)))


def _plain(value):
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
