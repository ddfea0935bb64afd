"""The graph reads an options string as Python does."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import NO_LANGUAGES
from t5_export.runtime.api.options import ALIASES, ONNX_ONLY, REQUEST_TABLE, Options, Policy

POLICIES = {
    "plain": Policy(),
    "beams": Policy(Options(beam_size=3, n_best=2, min_decode_length=2, target_prefix="So, ")),
    "sampling": Policy(Options(temperature=0.5, top_k=2, n_best=3)),
    "choices": Policy(Options(beam_size=3), choices=("yes", "no")),
}
NAMES = [name for name in (*REQUEST_TABLE, *ALIASES) if name not in ONNX_ONLY]
NUMERALS = st.sampled_from(["0", "1", "2", "3", "0.5", "1.", "+2", "-0", "-1", "99", "2e0", "20E-1", "1e99"])
ODD = st.sampled_from(
    ["", "True", "NEVER", "fal\u017fe", "nan", "inf", "0x2", "1_0", "\u0662", "1=1", "é" * 50]
) | st.text('", a\n=é', max_size=6)
PARTS = st.tuples(
    st.sampled_from([*NAMES, *NAMES[:5], "do_sample", "target_prefix", "Beam_size", ""]),
    st.sampled_from(["=", "=", "=", " =\t", ""]),
    st.one_of(NUMERALS, NUMERALS, NUMERALS, ODD),
).map("".join)


@pytest.fixture(scope="module", params=POLICIES)
def policy(request):
    return POLICIES[request.param]


@pytest.fixture(scope="module")
def parse(policy):
    import tensorflow as tf

    from t5_export.exporters.saved_model.native import faults, options

    with tf.Graph().as_default() as graph:
        texts = tf.compat.v1.placeholder(tf.string, [None])
        *values, errors = options.parse(texts, policy)
        parsed = *values, faults.for_their_rows(errors)
    with tf.compat.v1.Session(graph=graph) as session:
        yield lambda rows: session.run(parsed, {texts: rows})


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.lists(st.lists(PARTS, max_size=3).map(",".join), min_size=1, max_size=4))
@example(["beam_size=99,beam_size=2", "beam_size=x,beam_size=2", "beam_size=2,beam_size=99"])
@example(["temperature=0." + "3" * 60, "beam_size=" + "0" * 60 + "2", "beam_size=2" + "0" * 50 + "e-50"])
@example(["top_k=" + "9" * 400, "temperature=." + "0" * 400 + "1", "seed=2147483647", "seed=2147483648"])
@example(["temperature=1e-60,n_best=2", "temperature=1e-60,beam_size=2", "top_p=0.9999999999"])
@example(
    ['target_prefix=" a, ""b""\n=", seed=1', 'target_prefix= a b ,seed="1"', 'target_prefix="a"b', "regex="]
)
@example(["num_beams=2,beam_size=3", "num_beams=2,beam_size=2", "do_sample=false,temperature=1", "top_p=0"])
def test_each_row_gets_pythons_values_or_pythons_complaint(parse, policy, rows):
    numbers, texts, errors = parse(rows)
    for row, (text, error) in enumerate(zip(rows, errors, strict=True)):
        try:
            expected = policy.options(text)
        except OptionError as refusal:
            if str(refusal) == NO_LANGUAGES:  # Languages are looked up later.
                continue
            expected = policy.defaults
            assert error
            if not {*',"\n'} & {*text}:  # Of several faults, either may be named.
                assert error.decode() == str(refusal).replace("'", "").replace("\\t", "")
        else:
            assert not error
        for name, column in numbers._asdict().items():
            assert column[row] == pytest.approx(float(getattr(expected, name)))
        for name, column in texts._asdict().items():
            assert column[row].decode() == getattr(expected, name)


@pytest.mark.parametrize("policy", ["plain"], indirect=True)
def test_a_complaint_about_broken_text_is_itself_valid_text(parse):
    *_, errors = parse([b"\xff\xfe=1", b"beam_size=\xe9", b"x" * 39 + "é日".encode()])
    assert [error.decode().split()[0] for error in errors] == ["unknown", "beam_size", "unknown"]
