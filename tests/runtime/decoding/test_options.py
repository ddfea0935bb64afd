"""One set of rules joins a request's options to an export's defaults, however they travel."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from t5_export.cli import precedence
from t5_export.errors import InputError
from t5_export.models.decoding import Decoding, as_meant, of_policy, overlay, resolve
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.option_strings import join_options
from t5_export.runtime.api.options import Options, Policy
from t5_export.sources.formats.gin_syntax import Binding

BEAMS = Options(beam_size=4, n_best=3, min_decode_length=15)
SAMPLING = Options(temperature=0.7, top_k=50, n_best=2)
VALUES = {"beam_size": [1, 2, 4], "n_best": [1, 2], "temperature": [0, 0.5], "top_k": [0, 5]}
VALUES |= {"min_decode_length": [0, 9], "max_decode_length": [5, 20]}
LAYERS = st.fixed_dictionaries({}, optional={name: st.sampled_from(x) for name, x in VALUES.items()})


@pytest.mark.parametrize(
    "defaults, chosen, changes",
    [
        (Options(), {"do_sample": False, "temperature": 1.0}, {}),
        (Options(), {"do_sample": True, "seed": None}, {"temperature": 1}),
        (Options(), {"top_p": np.float32(0.5)}, {"temperature": 1, "top_p": 0.5}),
        (Options(), {"top_p": 0}, {"temperature": 1, "top_p": 1e-6}),
        (Options(), {"top_p": 1, "top_k": 0}, {}),
        (SAMPLING, {"do_sample": "true"}, {}),
        (SAMPLING, {"do_sample": False}, {"temperature": 0, "n_best": 1}),
        (SAMPLING, {"num_beams": 3}, {"temperature": 0, "beam_size": 3}),
        (BEAMS, {"temperature": 2}, {"temperature": 2, "beam_size": 1}),
        (BEAMS, {"beam_size": 2}, {"beam_size": 2, "n_best": 2}),
        (BEAMS, {"max_new_tokens": 10}, {"max_decode_length": 10, "min_decode_length": 10}),
    ],
)
def test_a_default_gives_way_to_what_a_request_chose(defaults, chosen, changes):
    policy, expected = Policy(defaults), dataclasses.replace(defaults, **changes)
    assert policy.options(chosen) == policy.options(join_options(expected.changed(defaults))) == expected


@pytest.mark.parametrize(
    "chosen, cause",
    [
        ({"temperature": 1, "num_beams": 2}, "temperature samples and beam_size searches"),
        ({"min_decode_length": 9, "max_decode_length": 8}, "must not exceed"),
        ({"num_beams": 2, "beam_size": 3}, "another name"),
        ({"do_sample": "maybe"}, "true or false"),
        ({"seed": "1" * 10**6 + "x"}, "seed must be a whole number"),
        ({"seed": 10**5000}, "seed must be a whole number"),
        ({"seed": [1]}, "not a list"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"target_prefix": "x" * 5000}, "at most 4096 characters"),
        ({"target_prefix": "\ud800"}, "must be text"),
        ({"banned_words": ["a", ""]}, "none of them empty"),
        ({"regex": "a", "json_schema": {}}, "only one of them"),
        ('target_prefix=say "no"', "wholly in double quotes"),
    ],
)
def test_a_refusal_is_short_and_names_the_cause(chosen, cause):
    with pytest.raises(OptionError, match=cause) as refusal:
        Policy().options(chosen)
    assert len(str(refusal.value)) < 200


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.lists(st.text(min_size=1), max_size=3))
def test_any_text_survives_the_string(text, words):
    chosen = {"target_prefix": text, "banned_words": words, "json_schema": {"const": text}, "seed": 1}
    options = Policy(Options(banned_words=("x",))).options(join_options(vars(Policy().options(chosen))))
    assert (options.target_prefix, options.banned_words, options.seed) == (text, tuple(words), 1)
    assert json.loads(options.json_schema) == {"const": text}


def test_a_saved_model_refuses_what_only_onnx_can_do(runtimes):
    assert runtimes["saved_model"].options({"regex": "", "num_beams": 2}).beam_size == 2
    with pytest.raises(OptionError, match="banned_words works only on ONNX"):
        runtimes["saved_model"].predict(["a"], banned_words=["a"])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(LAYERS, min_size=2, max_size=4))
@example([{"beam_size": 4, "n_best": 3}, {"beam_size": 8}])
@example([{"temperature": 0.5}, {"top_k": 5}, {"beam_size": 2}])
def test_checkpoint_gin_flag_and_request_fold_alike(layers):
    policy = Policy()
    try:
        for layer in layers:
            policy = Policy(policy.options(layer))
    except OptionError:
        return
    stacked = functools.reduce(lambda below, x: overlay(Decoding(**x), below), layers, Decoding())
    assert resolve(combined(*layers)).defaults == resolve(stacked).defaults == policy.defaults


def combined(*layers):
    """Gin files, and then flags."""
    *files, flags = [[Binding("", "Decoding", *pair) for pair in layer.items()] for layer in layers]
    return Decoding(**{x.argument: x.value for x in precedence.combine(files, flags)})


@pytest.mark.parametrize("flags", [{}, {"max_decode_length": 9}, {"temperature": 0}])
def test_gins_n_best_holds_for_the_checkpoints_beams(flags):
    assert resolve(overlay(combined({"n_best": 3}, flags), Decoding(beam_size=4))).defaults.n_best == 3


@pytest.mark.parametrize(
    "mistake",
    [{"beam_size": 4, "temperature": 0.8}, {"min_decode_length": 9, "max_decode_length": 4}, {"n_best": 3}],
)
def test_a_contradiction_within_one_gin_file_is_reported(mistake):
    with pytest.raises(InputError):
        resolve(combined(mistake, {"seed": 1}))


def test_an_export_with_choices_refuses_what_it_would_ignore():
    policy = resolve(Decoding(choices=["yes", "no"], beam_size=4))
    assert policy.options("do_sample=false,temperature=0.8,max_new_tokens=20,truncate=true").truncate
    for chosen in ("beam_size=2", "do_sample=true", "target_prefix=y"):
        with pytest.raises(OptionError, match="one of its choices"):
            policy.options(chosen)


@pytest.mark.parametrize(
    "decoding, positions, expected",
    [
        (Decoding(), None, (2048, False, 1024)),
        (Decoding(), 64, (64, False, 64)),
        (Decoding(max_input_length=9, decode_length_limit=2000), None, (9, True, 2000)),
        (Decoding(max_input_length=9, truncate=False), None, (9, False, 1024)),
        (Decoding(truncate=True, max_decode_length=5), None, (2048, True, 5)),
    ],
)
def test_text_is_cut_only_if_somebody_asked(decoding, positions, expected):
    policy = resolve(decoding, positions)
    assert (policy.max_input_length, policy.defaults.truncate, policy.defaults.max_decode_length) == expected


def test_a_stored_policy_keeps_its_settings_and_an_older_one_still_cuts():
    policy = resolve(Decoding(sequence_bias=[[[3, 4], -2]], banned_words=["a"]))
    stored = json.loads(json.dumps(dataclasses.asdict(policy)))
    assert Policy.from_json(stored) == policy == resolve(overlay(of_policy(policy), Decoding(temperature=1)))
    del stored["defaults"]["truncate"]
    assert Policy.from_json(stored).defaults.truncate


@pytest.mark.parametrize(
    "chosen, inherited, expected",
    [
        (Decoding(max_decode_length=10), Decoding(min_decode_length=15), {"min_decode_length": 10}),
        (
            Decoding(decode_length_limit=9),
            Decoding(min_decode_length=15, max_decode_length=30),
            {"min_decode_length": 9},
        ),
        (
            Decoding(beam_size=2),
            Decoding(temperature=0.5, top_k=50, n_best=5),
            {"temperature": 0, "n_best": 2},
        ),
        (
            Decoding(temperature=0),
            Decoding(temperature=0.5, top_k=50, n_best=5),
            {"temperature": 0, "n_best": 1},
        ),
        (Decoding(top_p=0.9), Decoding(beam_size=4), {"temperature": 1, "beam_size": 1}),
    ],
)
def test_a_checkpoints_setting_gives_way_to_the_users(chosen, inherited, expected):
    defaults = vars(resolve(overlay(chosen, inherited)).defaults)
    assert {name: defaults[name] for name in expected} == expected


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("summarize:", "summarize: "),
        ("a: ", "a: "),
        ("a:\n", "a:\n"),
        ("", ""),
        ("翻译：", "翻译："),
        ('say "', 'say "'),
    ],  # noqa: RUF001
)
def test_a_prefix_is_not_glued_to_the_first_word(typed, meant):
    assert as_meant(Decoding(prefix=typed)).prefix == meant


@pytest.mark.parametrize("bias", [[[[], 1]], [[[1], float("inf")]], [[[-1], 1]], [1], {(1,): 1}])
def test_a_malformed_sequence_bias_is_refused(bias):
    with pytest.raises(InputError, match="sequence_bias"):
        resolve(Decoding(sequence_bias=bias))
