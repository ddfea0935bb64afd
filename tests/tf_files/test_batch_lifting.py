import pytest

import t5_export
from t5_export.errors import InputError
from tests.builders import mesh
from tests.columns import to_rows


@pytest.mark.parametrize(
    ("v1_behavior", "option_sets"),
    [
        pytest.param(True, [{"batch_size": 4, "eval_with_score": True}], marks=pytest.mark.both_tensorflows),
        pytest.param(
            True, [{"batch_size": 1}, {"batch_size": 1, "beam_size": 3}], marks=pytest.mark.thorough
        ),
        pytest.param(False, [{"batch_size": 4}], marks=pytest.mark.thorough),
    ],
    ids=["scores", "tensorflow_1_loops", "tensorflow_2_loops"],
)
def test_an_upstream_export_answers_any_batch_as_it_answered_single_rows(v1_behavior, option_sets, tmp_path):
    import tensorflow as tf

    from t5_export.tf_files import batch_lifting

    for fixed in mesh.upstream_exports(mesh.model_dir("t5.1.1"), tmp_path, option_sets, v1_behavior):
        lifted = f"{fixed}-lifted"
        batch_lifting.lift(str(fixed), lifted)
        before, after = t5_export.load(fixed), t5_export.load(lifted)
        names = before.signatures["serving_default"].inputs

        def ask(model, texts, names=names):
            return to_rows(model.run("serving_default", dict.fromkeys(names, texts)))

        with pytest.raises(ValueError, match="more than one element"):
            ask(before, mesh.PROMPTS)
        expected = [pytest.approx(ask(before, [prompt])[0], abs=1e-4) for prompt in mesh.PROMPTS]
        assert ask(after, []) == []
        assert ask(after, mesh.PROMPTS * 9) == expected * 9

        reloaded = tf.saved_model.load(lifted)
        reply = reloaded.signatures["serving_default"](**dict.fromkeys(names, tf.constant(mesh.PROMPTS)))
        assert to_rows({name: value.numpy() for name, value in reply.items()}) == expected
        with pytest.raises(InputError, match="cannot be lifted"):
            batch_lifting.lift(lifted, f"{lifted}-again")
