"""Every way to pool, in the graph. `Pooling.apply` is held to sentence-transformers elsewhere."""

import dataclasses

import numpy as np

import t5_export
from t5_export import sources
from t5_export.runtime.description.pooling import Pooling
from t5_export.sources.request import SourceRequest
from tests.builders.huggingface import PROMPTS


def test_each_mode_pools_a_rows_own_states_and_not_its_padding(checkpoint, reference, tmp_path):
    from t5_export.exporters.saved_model.native import saving

    pooling = Pooling(("first", "max", "mean", "mean_sqrt_length", "weighted_mean", "last"), normalizes=True)
    model = sources.read(SourceRequest(str(checkpoint)))
    architecture = dataclasses.replace(
        model.architecture,
        decoder=dataclasses.replace(model.architecture.decoder, layers=()),
        pooling=pooling,
    )
    saving.save(dataclasses.replace(model, architecture=architecture), str(tmp_path), None, (), False, False)
    states = [reference.model.encoder(**reference.encode([text]))[0][0].detach().numpy() for text in PROMPTS]
    expected = [pooling.apply(own, {}) for own in states]
    np.testing.assert_allclose(t5_export.load(tmp_path).embed(PROMPTS), expected, atol=1e-5)
