import contextlib
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog
from t5_export.models.decoding import Decoding
from t5_export.models.text import MeshOnlyModel
from t5_export.sources.formats import gin_syntax
from t5_export.sources.mesh import bindings as mesh_bindings
from t5_export.sources.mesh.operative_config import references_in
from t5_export.sources.notes import Notes
from tests.builders import mesh
from tests.fixtures.mesh import append, read

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def parsed(text):
    return gin_syntax.parse(text, "the test")


def test_imports_tasks_and_stale_bindings_do_not_reach_mesh(copied):
    directory = copied()
    append(
        directory,
        "import t5.data.sentencepiece_vocabulary\nimport my.own.tasks\ninclude 'gone.gin'\n"
        "my_preprocessor.rate = @my.schedule()\nrun.init_checkpoint = 'gs://theirs/model.ckpt-1'\n"
        "decoder/Unitransformer.loss_fn = @my_loss\nUnitransformer.removed_since = 3\nrun.mode = %undefined",
    )
    with pytest.raises(InputError, match="does not have.*\n.*--ignore_setting=removed_since"):
        read(directory)
    model = read(directory, ignored_settings=("removed_since",))
    assert model.mesh.gin_config == read(mesh.model_dir("t5.1.1")).mesh.gin_config


@pytest.mark.parametrize(
    ("binding", "cause"),
    [
        ("decoder/make_layer_stack.layers = [@my.Layer]", "not one of Mesh-TF's layers"),
        ("decoder/Unitransformer.max_length = @utils.decode_from_file()", "not one of Mesh-TF's layers"),
        ("decoder/DenseReluDense.activation = 'Print'", "not an activation"),
        (
            "encoder/make_layer_stack.layers = [({'activation': 'Print'}, @DenseReluDense)]",
            "not an activation",
        ),
        ("decoder/Unitransformer.d_model = %width", "%width, which is not defined"),
        ("num_layers = 1000000000", "num_layers cannot be"),
        ("run.model_type = 'aligned'", "cannot decode"),
        ("run.predict_fn = @my.predict", "--ignore_setting=predict_fn"),
        ("Bitransformer.decode.beam_size = @my.beams()", "--ignore_setting=beam_size"),
        ("SentencePieceVocabulary.reverse_extra_ids = False", "changes the ids"),
    ],
)
def test_what_could_run_code_or_makes_no_sense_is_refused(copied, binding, cause):
    directory = copied()
    append(directory, binding)
    with pytest.raises(InputError, match=cause):
        read(directory)


@pytest.mark.parametrize(
    "binding",
    [
        "unit_scaling_convention.value = True",
        "VocabEmbedding.scale_variable_like_classifier_weights = True",
        "decoder/Unitransformer.sinusoid_positional_embedding = True",
        "decoder/Unitransformer.input_full_attention = True",
        "encoder/SelfAttention.attention_kwargs = {'extra_logit': 0.0}",
        "encoder/SelfAttention.attention_func = 'hybrid'",
        "encoder/DenseReluDense.activation = ['relu', 'linear']",
        "EncDecAttention.fold_scaling_into_initializer = False",
        "make_layer_stack.layer_stack_cls = @ReversibleLayerStack",
        "encoder/make_layer_stack.layers = [@narrow/SelfAttention, @DenseReluDense]",
        "encoder/LayerStack.sublayers_per_layer = [@sublayer_call_layer, @sublayer_rms_norm]",
        "beam_search.num_prefilter = 4",
    ],
)
def test_a_setting_that_changes_the_arithmetic_but_no_shape_is_not_plain_t5(copied, binding):
    directory = copied()
    append(directory, binding)
    assert isinstance(read(directory), MeshOnlyModel)


def test_a_checkpoints_search_is_inherited_and_its_sampling_is_not(copied):
    directory = copied()
    append(directory, "Bitransformer.decode.beam_size = 4\nBitransformer.decode.alpha = 0.8")
    append(directory, "Bitransformer.decode.temperature = 1.0\nsample_autoregressive.temperature = 1.0")
    lengths = {"max_input_length": mesh.INPUT_LENGTH, "max_decode_length": mesh.TARGET_LENGTH}
    assert read(directory).decoding == Decoding(
        beam_size=4, length_penalty=0.8, beam_scoring="mesh", **lengths
    )
    wished = read(directory, gin="Bitransformer.decode.temperature = 0.7").policy.defaults
    assert (wished.temperature, wished.beam_size) == (0.7, 1)


def test_learned_positions_bound_the_default_lengths(copied):
    directory = copied("learned_positions")
    append(directory, "run.sequence_length = 512")
    policy = read(directory).policy
    assert (policy.max_input_length, policy.defaults.max_decode_length) == (64, 64)
    assert policy.defaults.truncate
    append(directory, "run.sequence_length = None")
    policy = read(directory).policy
    assert (policy.max_input_length, policy.defaults.truncate) == (64, False)


def test_upstream_decoding_bindings():
    text = (
        "Bitransformer.decode.max_decode_length = 20\n"
        "utils.run.sequence_length = {'inputs': 99, 'targets': 7}\n"
        "Unitransformer.sample_autoregressive.temperature = 0.5\nBitransformer.decode.sampling_keep_top_k = 5"
    )
    expected = Decoding(max_input_length=99, max_decode_length=20, temperature=0.5, top_k=5)
    assert mesh_bindings.decoding_from(parsed(text), Notes()) == expected
    with pytest.raises(InputError, match="cannot honour"):
        mesh_bindings.decoding_from(parsed("sample_autoregressive.never_end = True"), Notes())


@pytest.mark.parametrize(
    ("name", "is_known"),
    [
        ("Bitransformer.decode.beam_size", True),
        ("utils.run.sequence_length", True),
        ("encoder/transformer_layers.SelfAttention.num_heads", True),
        ("SentencePieceVocabulary.extra_ids", True),
        ("unit_scaling_convention.value", True),
        ("sublayer_rms_norm.epsilon", True),
        ("MIXTURE_NAME", True),
        ("Bitransformer.decode.beam_sise", False),
        ("Bitransfomer.decode.beam_size", False),
        ("exprot.model_dir", False),
    ],
)
def test_upstream_names_are_told_from_typos(name, is_known):
    assert mesh_bindings.is_upstream_name(*parsed(f"{name} = 1")) == is_known


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    directory = shutil.copytree(mesh.model_dir("t5.1.1"), tmp_path_factory.mktemp("config") / "model")
    return directory, gin_syntax.parse_file(str(directory / "operative_config.gin"))


@settings(seeded, max_examples=20)
@given(st.randoms(), st.sampled_from(["\n", "\r\n", "  # note\n\n"]), st.sampled_from(["utf-8-sig", "utf-8"]))
def test_order_repeats_line_ends_and_encoding_change_nothing(scratch, random, line_end, encoding):
    directory, statements = scratch
    lines = [str(statement) for statement in statements if isinstance(statement, gin_syntax.Binding)]
    lines += random.sample(lines, 10)
    random.shuffle(lines)
    (directory / "operative_config.gin").write_bytes(line_end.join(lines).encode(encoding))
    found, expected = read(directory), read(mesh.model_dir("t5.1.1"))
    assert (found.architecture, found.decoding) == (expected.architecture, expected.decoding)
    assert sorted(found.mesh.gin_config.splitlines()) == sorted(expected.mesh.gin_config.splitlines())


_ATOMS = st.sampled_from(
    [
        *(
            "None",
            "True",
            "0",
            "-1",
            "2",
            "1e999",
            "0.5",
            "99999999999",
            "1j",
            "b'x'",
            "''",
            "'relu'",
            "'a\\nb'",
        ),
        *("%d_model", "%nothing", "@SelfAttention", "@x/LayerStack()", "@os.system", "@utils.run()"),
    ]
)
_VALUES = st.recursive(
    _ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(_ATOMS, inner).map(lambda pair: f"{{{pair[0]}: {pair[1]}}}")
    ),
    max_leaves=4,
)
_MORE_NAMES = [
    *("Bitransformer.decode.beam_size", "Bitransformer.decode.alpha", "run.vocabulary", "MIXTURE_NAME"),
    *("SentencePieceVocabulary.extra_ids", "SentencePieceVocabulary.sentencepiece_model_file"),
]


@settings(seeded, max_examples=200)
@given(st.data())
def test_any_value_anywhere_is_read_or_refused_and_names_only_mesh_layers(scratch, data):
    directory, statements = scratch
    bindings = [statement for statement in statements if isinstance(statement, gin_syntax.Binding)]
    names = st.sampled_from([binding.name for binding in bindings] + _MORE_NAMES)
    changes = [
        f"{name} = {value}" for name, value in data.draw(st.lists(st.tuples(names, _VALUES), max_size=3))
    ]
    (directory / "operative_config.gin").write_text("\n".join([*map(str, bindings), *changes]))
    model = None
    with contextlib.suppress(InputError):
        model = read(directory).with_decoding(Decoding())
    for binding in parsed(model.mesh.gin_config)[:-1] if model else ():
        assert catalog.model_part(binding.selector)
        assert all(catalog.model_part(r.name.rpartition("/")[2]) for r in references_in(binding.value))


@pytest.mark.parametrize("objective", ["span", "span_3_15_u_u", "iid_15_u_u", "prefix_lm"])
def test_a_config_made_from_t5s_objectives_is_read(copied, objective):
    directory = copied()
    append(directory, (catalog._root("t5") / "models/gin/objectives" / f"{objective}.gin").read_text())
    assert read(directory).architecture == read(mesh.model_dir("t5.1.1")).architecture


@pytest.mark.parametrize(
    "value", ["@preprocessors.random_spans_targets_length()", "%undefined", "'long'", "-1", "1000000"]
)
def test_a_flag_overrules_any_length_of_the_config(copied, value):
    directory = copied()
    append(directory, f"run.sequence_length = {{'inputs': 40, 'targets': {value}}}")
    model = read(directory)
    policy = model.with_decoding(Decoding(max_decode_length=9)).policy
    assert (policy.max_input_length, policy.defaults.max_decode_length) == (40, 9)
    if value != "1000000":
        assert model.policy.defaults.max_decode_length == 1024
        assert any(f"ignored {value}" in note for note in model.source.notes)
