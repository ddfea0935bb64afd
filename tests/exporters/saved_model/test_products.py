"""Every layout of a matrix against NumPy, at widths that no tiny model has."""

import numpy as np
import pytest
import tensorflow as tf

from t5_export import sources
from t5_export.exporters.saved_model.native import products, saving
from t5_export.models import fusion
from t5_export.sources.request import SourceRequest
from t5_export.tf_files.session import Session
from tests.builders import huggingface


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sources.read(SourceRequest(str(huggingface.tiny_t5(tmp_path_factory.mktemp("relu")))))


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize("outputs", [1, 128, 201, 16_387])
def test_a_layout_multiplies_and_looks_up(model, dtype, outputs):
    random = np.random.default_rng(0)
    values = random.integers(-3, 4, (12, outputs)).astype(np.float32)  # Exact in bfloat16, as their sums are.
    x, ids = random.integers(-3, 4, (3, 12)).astype(np.float32), [0, outputs // 2, outputs - 1]
    for name, parts in fusion.fused_tensors(model.architecture).items():
        if name == "embedding" or name.endswith(("0.feed_forward.wi", "0.feed_forward.wo")):
            matrix = products.matrix_for(model.architecture, name, [*parts.values()][0], values.shape, dtype)
            stored = matrix.arrange(values, np)
            assert stored.shape == matrix.stored_shape
            np.testing.assert_array_equal(matrix.arrange(tf.constant(values), tf), stored)
            matrix.attach(tf.cast(stored, matrix.dtype))
            np.testing.assert_array_equal(matrix.multiply(tf.constant(x)), x @ values)
            np.testing.assert_array_equal(matrix.columns(tf.constant(ids)), values.T[ids])


@pytest.mark.in_ci
def test_bfloat16_with_a_widened_matrix_and_one_kept_in_float(model, tmp_path):
    def scores(name, bits, kept):
        saving.save(model, str(tmp_path / name), bits, kept, False, False)
        asked = {"inputs": huggingface.PROMPTS, "targets": huggingface.PROMPTS}
        return Session(str(tmp_path / name)).run("score", asked)["token_log_probs"]

    found = scores("bfloat16", 16, ["decoder.0.self_attention.o"])
    stored = tf.train.load_checkpoint(f"{tmp_path}/bfloat16/variables/variables").get_variable_to_dtype_map()
    assert stored["decoder.0.self_attention.o"] == tf.float32
    assert stored["decoder.1.self_attention.o"] == stored["decoder.0.feed_forward.wo.bfloat16"] == tf.bfloat16
    assert 0 < np.abs(found - scores("float32", None, [])).mean() < 0.05
