import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5_export.runtime.api.limits import MAX_ROWS
from t5_export.runtime.api.signatures import Signature, TensorSpec
from t5_export.runtime.server import wire
from t5_export.runtime.server.protocols import tf_serving
from t5_export.runtime.server.wire import BadRequest, TooLarge
from tests.runtime.server.harness import PREDICT

TEXT = TensorSpec("string", (None,))
SIGNATURES = {
    "serving_default": Signature({"inputs": TEXT}, {}),
    "generate": Signature({"inputs": TEXT, "options": TEXT}, {}),
    "ids": Signature({"ids": TensorSpec("int32", (None, 2))}, {}),
    "floats": Signature({"x": TensorSpec("float32", None)}, {}),
    "flags": Signature({"on": TensorSpec("bool", (None,))}, {}),
}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def parse(fields):
    body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return tf_serving.read_tensors(body, SIGNATURES)


@pytest.mark.parametrize(
    "fields",
    [
        {"instances": ["a", "é"]},
        {"instances": [{"inputs": "a"}, {"inputs": {"b64": "w6k="}}], "signature_name": ""},
        {"inputs": ["a", {"b64": "w6k="}]},
        {"inputs": {"inputs": ["a", "é"]}, "signature_name": "serving_default"},
        {"instances": ["a", "é"], "parameters": {}},
        '\ufeff{"instances":\r\n["a", "é"]}'.encode(),
    ],
)
def test_every_form_gives_the_same_tensor(fields):
    assert parse(fields).inputs["inputs"].tolist() == [b"a", "é".encode()]


def test_vertex_parameters_become_options_where_they_can_apply(onnx_server):
    body = {"instances": ["a", "b"], "parameters": {"beam_size": 4, "n_best": 2}}
    assert [len(row["outputs"]) for row in onnx_server.call(PREDICT, body)[1]["predictions"]] == [2, 2]
    for more, cause in (
        ({"beam_size": 4}, "unknown parameter 'beam_size'"),
        ({"parameters": {"seed": "1,beam_size=4"}}, "seed must be a whole number"),
        ({"signature_name": "embed"}, "does not decode"),
    ):
        assert cause in onnx_server.call(PREDICT, body | more)[1]["error"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (b"", "JSON parse error"),
        (b'{"instances": ["a",', "line 1 column 20"),
        (b'{"instances": ["\xff"]}', "JSON parse error"),
        (b'{"instances": ["\\ud800"]}', "surrogate"),
        (b'{"instances": [' + b"9" * 5000 + b"]}", "JSON parse error"),
        (b"[" * 100_000, "nested deeper"),
        (b'{"x": ' + b"[" * 32 + b"]" * 32 + b"}", "nested deeper"),
        (["a"], "must be a JSON object"),
        ({}, "either"),
        ({"instances": ["a"], "inputs": ["a"]}, "not both"),
        ({"instances": "a"}, "instances: expected a list, got text"),
        ({"instances": []}, "empty"),
        ({"instances": ["a"], "beam_size": 4}, "unknown parameter 'beam_size'"),
        ({"instances": [1]}, "takes text.*not a number"),
        ({"instances": ["a", None]}, "not null"),
        ({"instances": [["a"]]}, r"shape \[None\], not \[1, 1\]"),
        ({"inputs": "a"}, r"shape \[None\], not \[\]"),
        ({"instances": [{"text": "a"}]}, "unknown input 'text'"),
        ({"instances": [{"b64": "not base64"}]}, "bad base64"),
        ({"instances": ["a"], "signature_name": "nope"}, "'nope' not found"),
        ({"instances": ["a"], "signature_name": []}, "signature_name: expected text, got a list"),
        ({"instances": [{"inputs": "a"}], "signature_name": "generate"}, "options is missing"),
        ({"instances": ["a"], "parameters": {"seed": 1}}, "parameters are not part"),
        ({"instances": [[1, 2], [3]], "signature_name": "ids"}, "ragged"),
        ({"instances": [[1, 2.5]], "signature_name": "ids"}, "whole numbers, not 2.5"),
        ({"instances": [[1, True]], "signature_name": "ids"}, "not true or false"),
        ({"instances": [[1, 2**31]], "signature_name": "ids"}, "range of int32"),
        ({"instances": [1e300], "signature_name": "floats"}, "range of float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause(fields, cause):
    with pytest.raises(BadRequest, match=cause) as refusal:
        parse(fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize("form", ["instances", "inputs"])
def test_rows_are_limited(form):
    assert len(parse({form: [""] * MAX_ROWS}).inputs["inputs"]) == MAX_ROWS
    with pytest.raises(TooLarge):
        parse({form: [""] * (MAX_ROWS + 1)})


def test_replies_have_tensorflow_servings_shapes():
    one = {"y": np.float32([1, 2])}
    two = one | {"raw_bytes": np.array([b"\xff", b"a"], dtype=object)}

    def reply(outputs, by_row):
        return json.loads(wire.dump(tf_serving.format_reply(outputs, by_row)))

    assert reply(one, True) == {"predictions": [1, 2]}
    assert reply(one, False) == {"outputs": [1, 2]}
    assert reply(two, True)["predictions"][0] == {"y": 1, "raw_bytes": {"b64": "/w=="}}
    assert reply(two, False) == {"outputs": {"y": [1, 2], "raw_bytes": [{"b64": "/w=="}, {"b64": "YQ=="}]}}
    with pytest.raises(BadRequest, match="first dimension"):
        reply(one | {"total": np.float32(3)}, True)


names = st.sampled_from(["inputs", "options", "ids", "x", "on", "b64", "seed"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner), max_leaves=8
)
bodies = st.builds(
    lambda form, value, extra: json.dumps({form: value, **extra}).encode(),
    st.sampled_from(["instances", "inputs"]),
    values | st.lists(values, max_size=3),
    st.fixed_dictionaries(
        {}, optional={"signature_name": st.sampled_from([*SIGNATURES]), "parameters": values}
    ),
)


@seeded
@given(bodies | st.binary())
def test_any_body_fits_its_signature_or_is_refused(body):
    try:
        request = parse(body)
    except BadRequest:
        return
    specs = SIGNATURES[request.signature].inputs
    assert set(request.inputs) == set(specs)
    for name, tensor in request.inputs.items():
        assert tensor.dtype == (object if specs[name].dtype == "string" else specs[name].dtype)
        assert specs[name].shape is None or tensor.ndim == len(specs[name].shape)


@seeded
@given(st.lists(st.binary(), min_size=1))
def test_bytes_survive_the_round_trip(rows):
    instances = [{"b64": base64.b64encode(row).decode()} for row in rows]
    tensor = parse({"instances": instances}).inputs["inputs"]
    assert tensor.tolist() == rows
    assert json.loads(wire.dump(tf_serving.format_reply({"echo_bytes": tensor}, True))) == {
        "predictions": instances
    }
