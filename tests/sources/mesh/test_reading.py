"""Checkpoints and vocabularies as people really have them, and as they get damaged."""

import os
import pickle
import shutil

import numpy as np
import pytest

from t5_export.errors import InputError
from t5_export.models.text import MeshOnlyModel
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.formats import hub
from tests.builders import mesh
from tests.fixtures.mesh import append, asked_for, read, rewrite_checkpoint

CHECKPOINT = f"model.ckpt-{mesh.STEP}"
BIG_SHARD = f"{CHECKPOINT}.data-00001-of-00002"
STANDARD_PATH = "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model"


def assert_same_model(found, name="t5.1.1"):
    expected = read(mesh.model_dir(name))
    assert (found.architecture, found.vocabulary) == (expected.architecture, expected.vocabulary)
    assert found.tensors.keys() == expected.tensors.keys()
    for key, tensor in pickle.loads(pickle.dumps(found)).tensors.items():
        np.testing.assert_array_equal(tensor.read(), expected.tensors[key].read())


def notes(model):
    return "\n".join(model.source.notes)


@pytest.mark.parametrize("name", mesh.ARCHITECTURES)
def test_only_plain_t5_gets_an_architecture(name):
    model = read(mesh.model_dir(name))
    assert isinstance(model, MeshOnlyModel) == (name in mesh.BEYOND_PLAIN)


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00002"])
def test_a_prefix_or_one_of_its_files_names_the_checkpoint(copied, suffix):
    directory = copied()
    rewrite_checkpoint(directory, lambda tensors: None, step=200)
    assert read(f"{directory}/{CHECKPOINT}{suffix}").source.step == mesh.STEP


def test_many_shards_and_every_optimizers_slots(copied):
    def add_slots(tensors):
        for suffix in ("/adam_m", "/adam_v", "_slot_m", "_momentum_v"):
            tensors[f"shared/embedding{suffix}"] = tensors["shared/embedding"]

    directory = copied()
    rewrite_checkpoint(directory, add_slots, shards=16)
    assert_same_model(read(directory))


def test_a_path_with_glob_characters(tmp_path):
    assert_same_model(read(shutil.copytree(mesh.model_dir("t5.1.1"), tmp_path / "run [lr=0.1] ä")))


def test_a_remote_directory():
    assert_same_model(read(f"file://{mesh.model_dir('t5.1.1')}"))


@pytest.mark.parametrize(
    ("content", "is_stale"),
    [(None, False), (f"/home/them/run/{CHECKPOINT}", False), ("gs://theirs/model.ckpt-7", True)],
)
def test_the_checkpoint_file_never_decides(copied, content, is_stale):
    directory = copied()
    (directory / "checkpoint").unlink()
    if content:
        (directory / "checkpoint").write_text(f'model_checkpoint_path: "{content}"\n')
    model = read(directory)
    assert (model.source.step, "stale" in notes(model)) == (mesh.STEP, is_stale)


def test_a_lower_step_that_a_later_run_wrote_is_not_passed_over_in_silence(copied):
    directory = copied()
    rewrite_checkpoint(directory, lambda tensors: None, step=5000)
    os.utime(directory / "model.ckpt-5000.index", (0, 0))
    with pytest.raises(InputError, match=f"two runs.*\n.*step={mesh.STEP} or --checkpoint_step=5000"):
        read(directory)
    assert read(directory, checkpoint_step=5000).source.step == 5000


def test_steps_are_ordered_as_numbers_and_an_incomplete_one_is_passed_over(copied):
    directory = copied()
    for step in (99, 1000, 2000):
        rewrite_checkpoint(directory, lambda tensors: None, step=step)
    (directory / "model.ckpt-2000.data-00000-of-00001").unlink()
    model = read(directory)
    assert model.source.step == 1000 and "model.ckpt-2000 lacks" in notes(model)
    assert read(directory, checkpoint_step=99).source.step == 99
    with pytest.raises(InputError, match=r"2000\.data-\* is missing.\n.*--checkpoint_step=1000"):
        read(directory, checkpoint_step=2000)
    with pytest.raises(InputError, match="steps there are: 99, 100, 1000, 2000"):
        read(directory, checkpoint_step=5)


def test_the_published_directory_with_a_missing_shard(shared_data):
    with pytest.raises(InputError, match="model.ckpt-0.data-00001-of-00002 is missing"):
        read(shared_data / "mesh-tiny-missing-shard")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (BIG_SHARD, lambda content: content[:-1], "truncated"),
        (BIG_SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (BIG_SHARD, lambda content: bytes(len(content)), "damaged or still being written"),
        (f"{CHECKPOINT}.index", lambda content: content[:100], "damaged or still being written"),
        (f"{CHECKPOINT}.index", lambda _: b"", "damaged or still being written"),
        ("sentencepiece.model", lambda content: content[:100], "not a SentencePiece model"),
        ("sentencepiece.model", lambda _: b"", "not a SentencePiece model"),
    ],
)
def test_damaged_files_are_refused_with_the_cause(copied, name, damage, cause):
    path = copied() / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        read(path.parent).tensors["embedding"].read()


def test_a_checkpoint_that_training_deletes_after_it_was_found(copied):
    directory = copied()
    model = read(directory)
    (directory / BIG_SHARD).unlink()
    with pytest.raises(InputError, match="deleted while it was being read"):
        model.tensors["embedding"].read()


def test_everything_missing_left_over_or_misshapen_is_listed_at_once(copied):
    def damage(tensors):
        tensors["decoder/extra"] = tensors.pop("decoder/logits/kernel")
        tensors["encoder/rms_norm/scale"] = np.ones(3, np.float32)

    directory = copied()
    rewrite_checkpoint(directory, damage)
    listing = r"missing: decoder/logits/kernel.*\n.*left over: decoder/extra.*\n.*misshapen: encoder/rms_norm"
    with pytest.raises(InputError, match=listing):
        read(directory)
    (directory / "operative_config.gin").unlink()
    with pytest.raises(InputError, match=listing):
        read(directory)


def test_a_config_of_another_model_is_refused(copied):
    directory = copied()
    append(directory, "num_heads = 4\nd_kv = 6")  # Only the position bias can tell.
    with pytest.raises(InputError, match="misshapen: .*relative_attention_bias"):
        read(directory)
    assert_same_model(read(directory, gin="SelfAttention.num_heads = 2\nd_kv = 12"))


def test_a_checkpoint_of_something_else_is_refused(copied):
    def replace(tensors):
        tensors.clear()
        tensors["bert/pooler/kernel"] = np.ones(2, np.float32)

    directory = copied()
    rewrite_checkpoint(directory, replace)
    with pytest.raises(InputError, match="not a Mesh-TF transformer.*bert/pooler"):
        read(directory)


@pytest.mark.parametrize("name", ["t5.1.0", "t5.1.1", "legacy_names", "unequal_depth", "one_head"])
def test_with_no_config_one_error_asks_for_all_that_the_shapes_cannot_show(copied, name):
    directory = copied(name)
    (directory / "operative_config.gin").unlink()
    bindings = asked_for(directory)
    assert [binding.split()[0] for binding in bindings] == [
        "DenseReluDense.activation",
        "sublayer_rms_norm.epsilon",
        "SelfAttention.fold_scaling_into_initializer",
        "unit_scaling_convention.value",
        "SentencePieceVocabulary.extra_ids",
    ]
    assert_same_model(read(directory, gin="\n".join(bindings)), name)
    assert asked_for(directory, gin="\n".join(bindings[1:])) == bindings[:1]


def test_the_answers_to_that_error_decide(copied):
    directory = copied("bias_per_layer")
    (directory / "operative_config.gin").unlink()
    answers = "\n".join(asked_for(directory)).replace("gelu", "swish").replace("1e-06", "0.01")
    assert_same_model(read(directory, gin=answers), "bias_per_layer")
    assert isinstance(read(directory, gin=answers.replace("True", "False")), MeshOnlyModel)


def test_a_missing_vocabulary_is_named_in_the_same_error(bare):
    directory, _ = bare
    (directory / "operative_config.gin").unlink()
    with pytest.raises(InputError, match="(?s)as --vocabulary.*DenseReluDense.activation"):
        read(directory)


def without(directory, name):
    config = directory / "operative_config.gin"
    config.write_text("".join(line for line in config.read_text().splitlines(True) if name not in line))
    return directory


def test_what_a_config_of_training_lacks_has_meshs_default_which_has_no_gate(copied):
    assert_same_model(read(without(copied("t5.1.0"), "DenseReluDense.activation")), "t5.1.0")
    gated = without(copied(), "DenseReluDense.activation")
    assert asked_for(gated) == ["DenseReluDense.activation = ['gelu', 'linear']"]


def test_spare_rows_are_not_taken_for_sentinels(copied):
    directory = without(copied(), "extra_ids")
    assert asked_for(directory) == [mesh.SENTINELS]
    assert read(directory, gin="SentencePieceVocabulary.extra_ids = 0").vocabulary.size == 156
    append(directory, "vocabularies.Vocabulary.extra_ids = 30")
    assert read(directory).vocabulary.size == 186


@pytest.mark.parametrize("name", ["talking_heads", "learned_positions", "decoder_only", "shared_stacks"])
def test_with_no_config_other_architectures_are_refused(copied, name):
    directory = copied(name)
    (directory / "operative_config.gin").unlink()
    with pytest.raises(InputError, match="operative_config.gin"):
        read(directory, gin="run.model_type = 'lm'" if name == "decoder_only" else "")


@pytest.mark.parametrize(("name", "epsilon"), [("legacy_names", None), ("t5.1.0", 1e-6)])
def test_the_variables_names_decide_between_old_and_new_norms(copied, name, epsilon):
    directory = copied(name)
    append(directory, "\n".join(f"{s}/LayerStack.norm_epsilon = {epsilon}" for s in ("encoder", "decoder")))
    assert_same_model(read(directory), name)


@pytest.fixture
def bare(copied, tmp_path):
    """A model directory, and its vocabulary somewhere else."""
    directory = copied()
    return directory, (directory / "sentencepiece.model").rename(tmp_path / "mine.model")


def test_the_vocabulary_comes_from_the_flag_or_the_config(bare):
    directory, vocabulary = bare
    with pytest.raises(InputError, match="--vocabulary"):
        read(directory)
    append(directory, "SentencePieceVocabulary.sentencepiece_model_file = '/gone/mine.model'")
    with pytest.raises(InputError, match="/gone/mine.model, is out of reach"):
        read(directory)
    assert_same_model(read(directory, vocabulary=str(vocabulary)))
    append(directory, f"SentencePieceVocabulary.sentencepiece_model_file = '{vocabulary}'")
    append(directory, "SentencePieceVocabulary.extra_ids = 10")
    assert read(directory).vocabulary.size == 166


def test_the_standard_vocabulary_comes_from_the_hub_and_a_note_says_so(bare, monkeypatch):
    directory, vocabulary = bare
    monkeypatch.setattr(
        hub, "download_file", lambda repo, name: {"google-t5/t5-small@main": str(vocabulary)}[repo]
    )
    append(directory, f"SentencePieceVocabulary.sentencepiece_model_file = '{STANDARD_PATH}'")
    model = read(directory)
    assert_same_model(model)
    assert "hub's copy" in notes(model)


@pytest.mark.parametrize(("rows", "advice"), [(32_128, "google-t5/t5-small"), (384, "bytes")])
def test_a_vocabulary_is_never_guessed_from_its_size(bare, rows, advice):
    def resize(tensors):
        tensors["shared/embedding"] = np.ones((rows, 32), np.float32)
        tensors["decoder/logits/kernel"] = np.ones((32, rows), np.float32)

    directory, _ = bare
    rewrite_checkpoint(directory, resize)
    with pytest.raises(InputError, match=f"nothing in .* says which vocabulary.*\n.*--vocabulary={advice}"):
        read(directory)
    if advice == "bytes":
        assert Tokenizer(read(directory, vocabulary=advice).vocabulary).encode("a", 9)[0] == [100, 1]


def test_a_single_stack_is_not_guessed_to_be_a_plain_language_model(copied):
    directory = copied("decoder_only")
    append(directory, "run.model_type = None")
    with pytest.raises(InputError, match="does not say how inputs were fed"):
        read(directory)


def test_the_vocabulary_comes_from_the_task_with_module_import(bare, tmp_path, monkeypatch, in_process):
    directory, vocabulary = bare
    (tmp_path / "their_tasks.py").write_text(
        "import seqio\n"
        f"feature = seqio.Feature(seqio.SentencePieceVocabulary({str(vocabulary)!r}, extra_ids=7))\n"
        "source = seqio.FunctionDataSource(lambda split, shuffle_files: None, ['train'])\n"
        "seqio.TaskRegistry.add('theirs', source, {'inputs': feature, 'targets': feature})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    append(directory, "import their_tasks\nMIXTURE_NAME = 'theirs'")
    with pytest.raises(InputError, match="task 'theirs' as --module_import"):
        read(directory)
    assert read(directory, module_imports=("their_tasks",)).vocabulary.size == 163
    with pytest.raises(InputError, match="--module_import=no_such_tasks failed"):
        read(directory, module_imports=("no_such_tasks",))


def test_two_vocabularies_in_the_directory_or_one_that_does_not_fit(copied):
    directory = copied()
    (directory / "other.model").write_bytes(mesh.sentencepiece_model(pieces=300))
    with pytest.raises(InputError, match="several vocabularies"):
        read(directory)
    with pytest.raises(InputError, match="400 ids, but the embedding has 256 rows"):
        read(directory, vocabulary=str(directory / "other.model"))


def test_sentinels_are_added_exactly_as_seqio_adds_them():
    import seqio

    directory = mesh.model_dir()
    theirs = seqio.SentencePieceVocabulary(str(directory / "sentencepiece.model"), mesh.EXTRA_IDS)
    ours = read(directory).vocabulary
    assert ours.sentencepiece_model == theirs.sp_model
    assert Tokenizer(ours).encode("<extra_id_0>", 9)[0] == [255, 1]
