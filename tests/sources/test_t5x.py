"""Checkpoints that T5X itself saved, held to T5X's own answers."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import t5_export
from t5_export import sources
from t5_export.errors import CheckFailed, InputError
from t5_export.sources.formats import gin_syntax
from t5_export.sources.notes import Notes
from t5_export.sources.request import SourceRequest
from t5_export.sources.t5x import network
from t5_export.system import downloads, files
from tests.builders import t5x_runs
from tests.builders.huggingface import CORPUS, PROMPTS, sentencepiece_model, tiny_model
from tests.fixtures.mesh import asked_for

STEP = f"checkpoint_{t5x_runs.STEP}"
TARGETS = ["onnx", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("saved_model", "triton"))]
EMBEDDING = "target.token_embedder.embedding"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved by T5X")
    with tarfile.open(t5x_runs.ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved / "gated", tmp_path / "my run")


def read(location, gin="", **options):
    bindings = tuple(gin_syntax.parse(gin, "the test"))
    return sources.read(SourceRequest(str(location), upstream_bindings=bindings, **options))


def append(run, text):
    with open(run / "config.gin", "a") as config:
        config.write(f"\n{text}\n")


def assert_same_model(found, expected):
    assert (found.architecture, found.vocabulary) == (expected.architecture, expected.vocabulary)
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].read(), tensor.read())


def assert_t5xs_answers(run, export_dir, target="onnx"):
    result = t5_export.export(run, export_dir, target=target)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    export, answers = t5_export.load(result.path), json.loads((run / "answers.json").read_text())
    assert export.predict(PROMPTS) == answers["texts"]
    scores = export.score(PROMPTS, [text[:6] for text in PROMPTS[::-1]])
    np.testing.assert_allclose(scores, answers["scores"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", t5x_runs.RUNS)
def test_an_export_gives_t5xs_answers(saved, name, target, tmp_path, in_process):
    assert_t5xs_answers(saved / name, tmp_path, target)


def test_the_layouts_of_earlier_releases(saved, run, tmp_path, in_process):
    """Version 2 kept bfloat16 as uint16, and the first Orbax left a placeholder for each array."""
    import ml_dtypes
    import tensorstore
    from flax import serialization, traverse_util

    index = serialization.msgpack_restore((run / STEP / "checkpoint").read_bytes())
    leaves = traverse_util.flatten_dict(index["optimizer"], is_leaf=lambda _, x: "kvstore" in x, sep=".")
    for path in list((run / STEP).glob("target.*")):
        values = tensorstore.open({"driver": "zarr", "kvstore": f"file://{path}"}).result().read().result()
        shutil.rmtree(path)
        spec = {
            "driver": "zarr",
            "kvstore": {"driver": "file", "path": f"{path.parent}/_optimizer.{path.name}"},
        }
        stored = tensorstore.open(spec, create=True, dtype="uint16", shape=values.shape).result()
        stored.write(values.astype(ml_dtypes.bfloat16).view(np.uint16)).result()
        leaves[path.name] = f"PLACEHOLDER://_optimizer.{path.name}"
    tree = {"_optimizer": traverse_util.unflatten_dict(leaves, sep=".")}
    (run / STEP / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    assert_t5xs_answers(run, tmp_path / "export")


def test_the_published_tiny_checkpoint_which_is_one_file(shared_data, tmp_path, in_process):
    import sentencepiece.sentencepiece_model_pb2 as proto

    pieces = proto.ModelProto.FromString(sentencepiece_model())
    for number in range(32_000 - len(pieces.pieces)):
        pieces.pieces.add(piece=f"<{number}>", score=-99)
    (vocabulary := tmp_path / "pieces.model").write_bytes(pieces.SerializeToString())
    with pytest.raises(InputError, match="says which vocabulary"):
        read(shared_data / "t5x-tiny")
    step = shutil.copytree(shared_data / "t5x-tiny", tmp_path / "run", copy_function=shutil.copyfile)
    step.chmod(0o700)
    append(step, "\n".join(asked_for(step, vocabulary=str(vocabulary))))
    options = {"vocabulary": vocabulary, "target": "onnx", "max_decode_length": 4}
    result = t5_export.export(step, tmp_path / "export", **options)
    assert "as Flax restores them" in result.report.oracle, result.report.caveat


def test_a_misread_checkpoint_fails_verification(saved, tmp_path, in_process, monkeypatch):
    monkeypatch.setitem(network._PROJECTIONS, "q", "key")
    monkeypatch.setitem(network._PROJECTIONS, "k", "query")
    with pytest.raises(CheckFailed, match="FAIL  log-probabilities"):
        t5_export.export(saved / "gated", tmp_path, target="onnx")


def test_the_oracle_does_not_follow_a_reader_that_guesses(run, tmp_path, in_process, monkeypatch):
    config = run / "config.gin"
    config.write_text(config.read_text().replace("mlp_activations", "# mlp_activations"))
    monkeypatch.setattr(Notes, "ask", lambda self, what, key, usual: usual)
    assert read(run).architecture.gated
    with pytest.raises((CheckFailed, InputError), match="state_dict"):
        t5_export.export(run, tmp_path / "export", target="onnx")


def test_reading_needs_no_jax(saved):
    script = (
        "import sys; from t5_export import sources; from t5_export.sources.request import SourceRequest;"
        "[sources.read(SourceRequest(path)).tensors['embedding'].read() for path in sys.argv[1:]];"
        "print({'jax', 'flax', 'orbax', 'tensorflow', 'torch'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", script, *(saved / name for name in t5x_runs.RUNS)]
    assert subprocess.check_output(command, text=True) == "set()\n"


@pytest.mark.parametrize(
    "location", ["{}/" + STEP, "{}/" + STEP + "/", "{}/" + STEP + "/checkpoint"], ids=str
)
def test_a_step_or_its_file_names_the_checkpoint(saved, location):
    found = read(location.format(saved / "gated"))
    assert_same_model(found, read(saved / "gated"))
    assert (found.source.step, found.policy.max_input_length) == (t5x_runs.STEP, t5x_runs.INPUT_LENGTH)


def upload(directory, url):
    for file in files.walk(str(directory)):
        if "state.param_states" not in file:
            files.copy(str(directory / file), f"{url}/{file}")


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_a_run_in_a_bucket(saved, bucket):
    upload(saved / "gated", bucket)
    with downloads.temporary():
        assert_same_model(read(bucket), read(saved / "gated"))


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_in_a_bucket_a_step_without_orbaxs_commit_mark_is_not_complete(saved, bucket):
    run = saved / "tied_by_orbax"
    upload(run, bucket)
    upload(run / STEP, f"{bucket}/checkpoint_9")
    with pytest.raises(InputError, match="no complete checkpoint_N.\nOrbax has not marked .*checkpoint_9"):
        read(bucket)
    files.copy(str(run / "config.gin"), f"{bucket}/{STEP}/commit_success.txt")
    with downloads.temporary():
        found = read(bucket)
        assert_same_model(found, read(run))
    assert found.source.step == t5x_runs.STEP and "checkpoint_9 is not complete" in found.source.notes[0]
    for location, step in (("", 9), ("/checkpoint_9", -1), ("/checkpoint_9/state", -1)):
        with pytest.raises(InputError, match="add an empty commit_success.txt"):
            read(bucket + location, checkpoint_step=step)


def test_the_highest_complete_step_is_chosen(run):
    for name in ("checkpoint_10", "checkpoint_30.tmp-1700000000"):
        shutil.copytree(run / STEP, run / name)
    (run / "checkpoint_20").mkdir()
    (run / "config.json").write_text("{}")
    assert (read(run).source.step, read(run, checkpoint_step=7).source.step) == (10, 7)
    with pytest.raises(InputError, match="Its steps are 7, 10"):
        read(run, checkpoint_step=20)


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("gated", ["T5Config.mlp_activations = ('gelu', 'linear')"]),
        ("tied_by_orbax", ["T5Config.mlp_activations = ('relu',)", "T5Config.logits_via_embedding = True"]),
    ],
)
def test_without_a_config_one_error_asks_for_all_that_the_shapes_cannot_show(saved, name, asked, tmp_path):
    run = shutil.copytree(saved / name, tmp_path / "run", ignore=shutil.ignore_patterns("config.gin"))
    (run / "pieces.model").write_bytes(sentencepiece_model(150))
    assert asked_for(run) == [*asked, "SentencePieceVocabulary.extra_ids = 100"]
    (run / "pieces.model").write_bytes(sentencepiece_model())
    answers = "\n".join([*asked, "SentencePieceVocabulary.extra_ids = 0"])
    assert_same_model(read(run, answers), read(saved / name))
    assert (
        read(run, answers.replace("gelu", "silu").replace("relu", "silu")).architecture.activation == "silu"
    )


def test_a_vocabulary_that_is_given_has_the_configs_sentinels(run, tmp_path):
    (given := tmp_path / "given.model").write_bytes(sentencepiece_model(150))
    assert read(run, vocabulary=str(given)).vocabulary.size == 150
    append(run, "seqio.SentencePieceVocabulary.sentencepiece_model_file = 'gs://theirs/v.100extra/x.model'")
    assert read(run, vocabulary=str(given)).vocabulary.size == 250


@pytest.mark.parametrize("target", TARGETS)
def test_a_vocabulary_has_its_own_end_token_and_may_name_languages(target, tmp_path, in_process):
    """Pile-T5 has Llama's ids, and MADLAD has these tags."""
    import sentencepiece
    import torch
    from flax import serialization

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.replace("G", "g").splitlines() * 4),
        model_writer=(content := io.BytesIO()),
        vocab_size=160,
        hard_vocab_limit=False,
        user_defined_symbols=["<2de>", "<2fr>"],
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    model = tiny_model(len(pieces), eos_token_id=pieces.eos_id())
    model.shared.weight.data[[1, 2]] = model.shared.weight.data[[2, 1]]  # The builder ends with id 1.
    (tmp_path / "llama.model").write_bytes(content.getvalue())
    tree = {"version": 3, "optimizer": {"target": t5x_runs.params_of(model)}}
    (tmp_path / "checkpoint_1").write_bytes(serialization.msgpack_serialize(tree))
    append(tmp_path, "T5Config.mlp_activations = ('relu',)\nT5Config.logits_via_embedding = True")

    def generated(text):
        return model.generate(torch.tensor([[*pieces.encode(text), 2]]), max_new_tokens=12)[0, 1:].tolist()

    texts = [text for text in (*PROMPTS, "12 345") if 0 not in pieces.encode(text)]
    plain, german = ([generated(tag + text) for text in texts] for tag in ("", "<2de> "))
    assert plain != german and any(ids[-1] == 2 for ids in plain + german)
    result = t5_export.export(tmp_path, tmp_path / "export", target=target, max_decode_length=12)
    export = t5_export.load(result.path)
    assert export.predict(texts) == pieces.decode(plain)
    assert export.predict(texts, target_language="German") == pieces.decode(german)

    assert 0 in pieces.encode("a 東 fox") and 0 in pieces.encode(export.policy.example()[0])
    for ask in (export.predict, export.embed):
        with pytest.raises(ValueError, match="took for padding"):
            ask(["a 東 fox"])
    export.warm_up()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda step: (step / EMBEDDING / "0.0").unlink(), "embedding in .* is incomplete or damaged"),
        (lambda step: (step / EMBEDDING / "0.0").write_bytes(b"\x1f\x8b"), "incomplete or damaged"),
        (lambda step: (step / EMBEDDING / ".zarray").unlink(), "hidden .zarray files"),
        (lambda step: shutil.rmtree(step / "target.decoder.logits_dense.kernel"), "missing: decoder/logits"),
        (
            lambda step: (step / "checkpoint").write_bytes((step / "checkpoint").read_bytes()[:99]),
            "truncated",
        ),
    ],
)
def test_an_interrupted_copy_is_refused(run, damage, message):
    damage(run / STEP)
    with pytest.raises(InputError, match=message):
        read(run).tensors["embedding"].read()


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("network.T5Config.num_heads = 4", "misshapen"),
        ("network.T5Config.mlp_activations = ('tanh', 'linear')", "mlp_activations must be"),
        ("layers.LayerNorm.epsilon = 1e-3", "--ignore_setting=epsilon"),
        ("network.T5Config.use_rotary = True", "--ignore_setting=use_rotary"),
        ("models.EncoderDecoderModel.module = @t5_architecture.EncoderDecoder()", "--ignore_setting=module"),
        ("models.EncoderDecoderModel.predict_batch_with_aux.num_decodes = 4", "--beam_size=4"),
        ("models.EncoderDecoderModel.decode_fn = @mine.decode", "--ignore_setting=decode_fn"),
        ("models.EncoderDecoderModel.output_vocabulary = @seqio.ByteVocabulary()", "different vocabularies"),
    ],
)
def test_a_config_that_cannot_be_followed_stops_the_export(run, binding, message):
    append(run, binding)
    with pytest.raises(InputError, match=message):
        read(run)


def test_t5xs_sampling_is_inherited(run):
    append(run, "models.EncoderDecoderModel.decode_fn = @decoding.temperature_sample")
    assert read(run).policy.defaults.temperature == 0
    append(run, "decoding.temperature_sample:\n  topk = 40\n  temperature = 0.5")
    assert (read(run).policy.defaults.temperature, read(run).policy.defaults.top_k) == (0.5, 40)


@pytest.mark.thorough
@pytest.mark.real_weights
def test_t5_small_written_out_as_t5x_gives_its_usual_translations(tmp_path):
    import orbax.checkpoint as orbax
    import transformers

    original = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    orbax.PyTreeCheckpointer().save(
        tmp_path / "checkpoint_1" / "state", {"target": t5x_runs.params_of(original)}
    )
    (tmp_path / "config.gin").write_text(
        "seqio.SentencePieceVocabulary.sentencepiece_model_file = "
        "'gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model'\n"
        "network.T5Config.vocab_size = 32128\nnetwork.T5Config.logits_via_embedding = True"
    )
    result = t5_export.export(tmp_path, tmp_path / "export", target="onnx")
    assert "as Orbax restores them" in result.report.oracle, result.report.caveat
    texts = [
        "translate English to German: The house is wonderful.",
        "translate English to French: Thank you.",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    written = original.generate(**tokenizer(texts, padding=True, return_tensors="pt"))
    found = t5_export.load(result.path).predict(texts)
    assert found == tokenizer.batch_decode(written, skip_special_tokens=True)
    assert found[0] == "Das Haus ist wunderbar."
