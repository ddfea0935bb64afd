"""One export for a batching server: with row errors, fixed choices and room for very long rows."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import t5_export
from t5_export.exporters.saved_model.exporter import SavedModelExporter
from t5_export.runtime.api import limits
from t5_export.runtime.api.limits import MAX_PADDING
from t5_export.runtime.api.signatures import NO_SCORE
from tests.builders.huggingface import CORPUS, PROMPTS
from tests.exporters.saved_model.test_native import read_meta_graphs
from tests.fixtures.exports import no_workers

CHOICES = ("the", "The", "very quiet")
TOO_MUCH_PADDING = limits.TOO_MUCH_PADDING.format(limit=MAX_PADDING)
LONG = 8192
SECRET = "s3cret"
# For each signature: its second input, a sound value and a bad one.
ROWS = {
    "generate": ("options", "do_sample=false", f"{SECRET}\udcff=1"),
    "rank": ("choices", "\t".join(CHOICES), f"{SECRET}\t"),
    "score": ("targets", "the", "a " * 8000),
}


@pytest.fixture(scope="module")
def path(checkpoint, tmp_path_factory):
    with no_workers():
        return t5_export.export(
            checkpoint,
            tmp_path_factory.mktemp("row errors"),
            exporter=SavedModelExporter(row_errors=True),
            decoding=t5_export.Decoding(choices=CHOICES, decode_length_limit=LONG),
            max_input_length=LONG,
            truncate=False,
        ).path


@pytest.fixture(scope="module")
def model(path):
    return t5_export.load(path, threads=1)


@pytest.fixture(scope="module")
def definitions(path):
    return read_meta_graphs(path)[0].signature_def


@pytest.fixture(scope="module")
def server(path):
    with bare_session(path) as call:
        yield call


@contextlib.contextmanager
def bare_session(path):
    """It passes on whatever the graph answers."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        definitions = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def

        def call(signature, trace=None, **inputs):
            found = definitions[signature]
            return session.run(
                {name: tensor.name for name, tensor in found.outputs.items()},
                {found.inputs[name].name: values for name, values in inputs.items()},
                options=trace and tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE),
                run_metadata=trace,
            )

        call.session = session
        yield call


def test_serving_default_answers_with_a_choice(model, reference):
    scores = np.array([reference.log_probs([text] * 3, CHOICES).sum(1) for text in PROMPTS])
    found = model.run("serving_default", {"inputs": PROMPTS})
    assert model.predict(PROMPTS) == [CHOICES[best] for best in scores.argmax(1)]
    np.testing.assert_allclose(found["probabilities"], softmax(scores, axis=1), atol=1e-4)
    assert found["labels"].tolist() == [[choice.encode() for choice in CHOICES]] * len(PROMPTS)
    rows = model.generate(PROMPTS, max_new_tokens=1)
    assert [row["outputs"] for row in rows] == [[text] for text in model.predict(PROMPTS, truncate=True)]
    np.testing.assert_allclose([row["scores"][0] for row in rows], scores.max(1), atol=1e-4)


def test_the_graph_of_an_export_with_choices_refuses_options_for_free_text(server):
    found = server("generate", inputs=["a"] * 3, options=["beam_size=2", "top_k=5", "target_prefix=a"])
    assert all(b"one of its choices" in error for error in found["error"])


@pytest.mark.parametrize("signature", ["serving_default", "embed"])
def test_a_row_that_is_too_long_has_an_error_of_its_own(server, signature):
    found, alone = server(signature, inputs=["a " * LONG, "a"]), server(signature, inputs=["a"])
    assert found["error"][0].startswith(b"the input has 8193 tokens") and not found["error"][1]
    answers = "outputs" if signature == "serving_default" else "embeddings"
    assert not found[answers][:1].astype(bool).any() and np.all(found[answers][1] == alone[answers][0])


def test_a_failing_request_quotes_no_row_to_its_neighbours(exports):
    import tensorflow as tf

    with bare_session(exports["saved_model"].path) as call:
        for options in ([f"{SECRET}=1", ""], ["", f"seed=\x03{SECRET}"], [f"seed={SECRET}"]):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"unknown option|seed must") as failure:
                call("generate", inputs=["a"] * len(options), options=options)
            assert (SECRET in failure.value.message) == (len(options) == 1)


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have other names there")
def test_under_the_cpp_loader_a_bad_row_neither_fails_nor_reaches_its_neighbours(
    path, definitions, reference
):
    def op(tensor):
        return tensor.name.removesuffix(":0")

    calls, neighbours = [], 300
    for signature, (second, sound, bad) in ROWS.items():
        inputs, outputs = definitions[signature].inputs, definitions[signature].outputs
        feeds = {
            op(inputs["inputs"]): [SECRET, *[PROMPTS[0]] * neighbours],
            op(inputs[second]): [bad, *[sound] * neighbours],
        }
        texts = outputs["targets" if signature == "score" else "outputs"]
        calls.append({"feeds": feeds, "fetches": [op(outputs["error"]), op(texts)]})
    command = [sys.executable, "-I", Path(__file__).with_name("c_loader.py"), path]
    done = subprocess.run(command, input=json.dumps(calls), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    best = CHOICES[reference.log_probs(PROMPTS[:1] * 3, CHOICES).sum(1).argmax()]
    expected = (
        (f"unknown option {SECRET}", best),
        ("choices must be", best),
        (TOO_MUCH_PADDING, "the"),
    )
    for (errors, texts), (complaint, answer) in zip(json.loads(done.stdout), expected, strict=True):
        assert errors[0].startswith(complaint) and errors[1:] == [""] * neighbours
        assert texts == ["", *[answer] * neighbours]


def test_a_refused_row_has_no_score_and_pads_nobody(server):
    assert server("generate", inputs=["a"], options=["n_best=9"])["scores"].tolist() == [[NO_SCORE]]
    ranked = server("rank", inputs=["a"], choices=["a\tb\t"])
    assert (ranked["scores"].tolist(), ranked["probabilities"].tolist()) == ([[NO_SCORE]], [[0]])
    targets = [ROWS["score"][2], "the " * 20, *["the"] * (MAX_PADDING // LONG + 9)]
    scored = server("score", inputs=[""] * len(targets), targets=targets)
    assert (scored["scores"] == NO_SCORE).nonzero()[0].tolist() == [0]
    assert scored["target_ids"].shape[1] == scored["target_tokens"][1] < 100


def test_the_loaded_model_raises_for_a_rows_error(model):
    with pytest.raises(ValueError, match="beam_size must be"):
        model.generate(PROMPTS, beam_size=0)
    with pytest.raises(ValueError, match="choices must be"):
        model.rank(PROMPTS, ["yes", ""])


@pytest.mark.in_ci
def test_long_rows_go_in_blocks_and_are_still_transformers(server, reference):
    import tensorflow as tf

    text, target = CORPUS * 10, CORPUS * 14
    trace = tf.compat.v1.RunMetadata()
    found = server("score", trace, inputs=[text], targets=[target])
    np.testing.assert_allclose(found["token_log_probs"], reference.log_probs([text], [target]), atol=1e-3)
    largest = max(
        np.prod([dimension.size for dimension in output.tensor_description.shape.dim])
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
        for output in node.output
    )
    assert 2**22 < largest <= 2**24 < reference.model.config.num_heads * int(found["input_tokens"][0]) ** 2


def test_a_nan_is_never_an_answer(checkpoint, exports, server):
    import tensorflow as tf

    def damage(session):
        [variable] = [
            x for x in session.graph.get_collection("variables") if x.op.name == "encoder.1.feed_forward.wi"
        ]
        values = session.run(variable)
        with session.graph.as_default():
            session.run(variable.assign(tf.tensor_scatter_nd_update(values, [[0] * values.ndim], [np.nan])))
        return lambda: variable.load(values, session)

    strict = t5_export.load(exports["saved_model"].path, threads=1)
    damage(strict.session._session)
    for ask in (
        lambda: strict.predict(PROMPTS),
        lambda: strict.predict(PROMPTS[:1]),
        lambda: strict.predict(PROMPTS, beam_size=3),
        lambda: strict.predict(PROMPTS, temperature=1, top_p=0.5, n_best=2),
        lambda: strict.embed(PROMPTS),
    ):
        with pytest.raises(ValueError, match="computed NaN"):
            ask()
    mend = damage(server.session)
    try:
        for signature, (second, sound, _) in ROWS.items():
            found = server(signature, inputs=["a"], **{second: [sound]})
            assert b"computed NaN" in found["error"][0] and (found["scores"] == NO_SCORE).all()
    finally:
        mend()
