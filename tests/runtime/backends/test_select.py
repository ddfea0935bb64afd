"""The reference itself, against transformers' processors."""

import numpy as np
import pytest

from t5_export.runtime.backends.select import select
from tests.runtime.backends.calls import Row, rows_of

SIZE = 5000
CUTS = [
    {"temperature": 0.6},
    {"top_k": 12},
    {"top_p": 0.3},
    {"top_p": 0.97},
    {"typical_p": 0.4},
    {"min_p": 0.05, "temperature": 1.5},
    {"temperature": 1.7, "top_k": 900, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8},
    {"penalized": tuple(range(0, SIZE, 2)), "penalty": 1.8, "biases": {4: 12.0, 5: -np.inf}, "top_k": 30},
]


def transformers_shares(logits, row):
    import torch
    from transformers.generation import logits_process as processors

    steps = [
        row.biases and processors.SequenceBiasLogitsProcessor({(i,): b for i, b in row.biases.items()}),
        row.penalized and processors.RepetitionPenaltyLogitsProcessor(row.penalty),
        processors.TemperatureLogitsWarper(row.temperature),
        row.top_k and processors.TopKLogitsWarper(row.top_k),
        row.top_p < 1 and processors.TopPLogitsWarper(row.top_p),
        row.min_p and processors.MinPLogitsWarper(row.min_p),
        row.typical_p < 1 and processors.TypicalLogitsWarper(row.typical_p),
    ]
    scores = torch.tensor(logits, dtype=torch.float64)
    for step in filter(None, steps):
        scores = step(torch.tensor([row.penalized or (0,)]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("settings", CUTS, ids=lambda settings: "+".join(settings))
def test_a_draw_falls_where_transformers_distribution_has_it(settings):
    random = np.random.default_rng(0)
    logits, row = (
        random.normal(0, 2.5, (1, SIZE)).astype(np.float32),
        Row(0, **({"temperature": 1.0} | settings)),
    )
    running, uniforms = np.cumsum(transformers_shares(logits, row)), random.random(60)
    rows = rows_of([row.but(uniforms=tuple(uniforms))], len(uniforms), vocab_size=SIZE)
    drawn = [select(logits, rows, step).ids[0, 0] for step in range(len(uniforms))]
    assert drawn == np.searchsorted(running, uniforms).tolist()


def test_candidates_are_edited_log_probabilities_and_ties_go_by_id():
    logits = np.log(np.array([[0.1, 0.3, 0.1, 0.4, 0.1]], np.float32))
    row = Row(0, candidates=5, biases={3: -np.inf}, penalized=(0,), penalty=2.0)
    found = select(logits, rows_of([row], vocab_size=5))
    assert found.ids.tolist() == [[1, 2, 4, 0, 3]]
    np.testing.assert_allclose(np.exp(found.scores[0]), [0.3, 0.1, 0.1, 0.01, 0], rtol=1e-5)
    shared_out = select(logits, rows_of([row], renormalizes=True, vocab_size=5))
    np.testing.assert_allclose(np.exp(shared_out.scores[0]) * 0.51, [0.3, 0.1, 0.1, 0.01, 0], rtol=1e-5)
