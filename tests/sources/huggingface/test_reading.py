"""What the Hugging Face reader infers, says and refuses."""

import collections
import enum
import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

from t5_export import sources
from t5_export.errors import InputError
from t5_export.sources.request import SourceRequest
from tests.builders.huggingface import GATED_UNTIED, tiny_t5
from tests.builders.huggingface_forms import FORMS, edit_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 242043056\n"


def read(directory, **request):
    paths = {name: str(value) if isinstance(value, os.PathLike) else value for name, value in request.items()}
    return sources.read(SourceRequest(str(directory), **paths))


def refused(message):
    return pytest.raises(InputError, match=message)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_t5(tmp_path_factory.mktemp("model"), **GATED_UNTIED)


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def state_of(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


def rewrite_weights(directory, change):
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


def test_reading_imports_nothing_heavy_and_holds_no_weights(original):
    script = (
        "import sys; from t5_export import sources; from t5_export.sources.request import SourceRequest;"
        "sources.read(SourceRequest(sys.argv[1]));"
        "print({'torch', 'tensorflow', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, original], text=True) == "set()\n"
    assert len(pickle.dumps(read(original).tensors)) < (original / "model.safetensors").stat().st_size / 10


def test_a_named_weight_file_is_not_passed_over(directory):
    torch.save(state_of(directory), named := directory / "pytorch_model.bin")
    with refused("transformers reads model.safetensors instead"):
        read(named)
    assert read(directory / "model.safetensors").source.notes == read(directory).source.notes
    (index := directory / "pytorch_model.bin.index.json").write_text("{}")
    with refused("move that file away to export pytorch_model.bin.index.json"):
        read(directory, weights=str(index))


def test_a_torch_files_tensors_are_read_one_at_a_time_without_torch(directory, monkeypatch):
    torch.save(state := state_of(directory), directory / "new.pt")
    torch.save(state, directory / "old.pt", _use_new_zipfile_serialization=False)
    with (
        zipfile.ZipFile(directory / "new.pt") as plain,
        zipfile.ZipFile(directory / "small.pt", "w") as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("new.pt", "old.pt", "small.pt"):
        model = read(directory, weights=directory / name)
        np.testing.assert_array_equal(model.tensors["lm_head"].read(), state["lm_head.weight"].numpy())
        assert len(pickle.dumps(model.tensors)) < (directory / name).stat().st_size / 8


@pytest.mark.parametrize("name", ["sharded_safetensors", "sharded_pytorch_bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "00002-of.* is truncated"),
        (lambda path: path.write_bytes(b""), "00002-of.* is truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "00002-of.*damaged"),
        (lambda path: path.write_text(LFS_POINTER), "Git LFS pointer"),
        (lambda path: path.unlink(), "00002-of.* is missing"),
    ],
)
def test_a_damaged_shard_is_named(name, damage, message, tmp_path):
    FORMS[name](tmp_path)
    damage(next(tmp_path.glob("*-00002-of-*")))
    with refused(message):
        read(tmp_path)


def test_nan_weights_are_refused(directory):
    rewrite_weights(directory, lambda tensors: tensors["lm_head.weight"].fill(np.nan))
    with refused("lm_head.weight in .* holds NaN"):
        read(directory).tensors["lm_head"].read()


def test_a_file_that_training_deletes_meanwhile_is_named(directory):
    model = read(directory)
    (directory / "model.safetensors").unlink()
    with refused("cannot read .*model.safetensors any more"):
        model.tensors["embedding"].read()


class Mode(enum.Enum):
    FAST = 1


class History(list):
    pass


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_whatever_lies_beside_the_weights_stays_inert(directory, is_zip, protocol):
    class Job:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    state = state_of(directory)
    parameters = collections.OrderedDict((name, torch.nn.Parameter(x)) for name, x in state.items())
    bystanders = {
        "job": Job(),
        "by_mode": {Mode.FAST: History([1, 2]), frozenset({Mode.FAST}): {Mode.FAST}},
        "counts": collections.defaultdict(list, a=[collections.deque([1]), collections.Counter("ab")]),
        "random": (np.random.default_rng(0), np.random.get_state(), torch.get_rng_state(), range(3), b"\xff"),
        "optimizer": torch.optim.Adam([torch.ones(2)]),
        "loss": torch.nn.CrossEntropyLoss(torch.ones(2)),
        "types": (
            torch.float16,
            torch.device("cpu"),
            torch.Size([1]),
            directory,
            functools.partial(print, 1),
        ),
        "best": {"bleu": torch.tensor(1.0)},
    }
    saving = {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    torch.save({"model": parameters, **bystanders}, directory / "last.pt", **saving)
    model = read(directory, weights=directory / "last.pt")
    np.testing.assert_array_equal(model.tensors["lm_head"].read(), state["lm_head.weight"].numpy())
    assert not (directory / "ran").exists()


def test_everything_wrong_with_the_tensors_is_listed_at_once(directory):
    def change(tensors):
        tensors["classifier.weight"] = tensors.pop("lm_head.weight")
        tensors["encoder.final_layer_norm.weight"] = np.ones(3, np.float32)

    rewrite_weights(directory, change)
    with refused(r"(?s)missing: lm_head.weight.*left over: classifier.weight.*misshapen: encoder.final"):
        read(directory)


def test_a_missing_decoder_does_not_make_an_encoder(directory):
    rewrite_weights(directory, lambda tensors: [tensors.pop(n) for n in list(tensors) if "decoder" in n])
    with refused("missing: decoder.block.0"):
        read(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "a 'bert' model, which cannot be exported"),
        ({"model_type": "switch_transformers"}, "These can: T5.*BART, Pegasus, Marian"),
        ({"architectures": ["T5ForSequenceClassification"]}, "head for SequenceClassification"),
        ({"quantization_config": {}}, "quantized already"),
        ({"num_layers": 1}, "left over: encoder.block.1"),
        ({"num_layers": 10**9}, "more layers"),
        ({"d_kv": "8"}, "d_kv must be a number"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"dense_act_fn": "mish"}, "activation 'mish'"),
        ({"pruned_heads": {"0": [1]}}, "heads are pruned"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(directory, changes, message):
    edit_json(directory / "config.json", **changes)
    with refused(message):
        read(directory)


def test_the_shapes_fill_a_configs_gaps_and_one_error_asks_for_the_rest(original, directory):
    (directory / "generation_config.json").unlink()
    gaps = '\r\n"model_type": "t5", "d_ff": 64.0, "d_kv": null}\r\n'
    (directory / "config.json").write_text("{" + gaps, encoding="utf-8-sig")
    with refused("nothing says") as refusal:
        read(directory)
    pasted = "{" + str(refusal.value).partition("models':")[2] + gaps
    assert json.loads(pasted).keys() >= {"tie_word_embeddings", "feed_forward_proj", "decoder_start_token_id"}
    (directory / "config.json").write_text(pasted)
    assert read(directory).architecture == read(original).architecture


def test_a_gate_with_no_name_has_transformers_relu(directory):
    edit_json(directory / "config.json", remove=["feed_forward_proj", "dense_act_fn"])
    assert (
        read(directory).architecture.activation
        == transformers.T5Config.from_pretrained(directory).dense_act_fn
    )


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [("dense_act_fn", "silu", "activation"), ("tie_word_embeddings", True, "tie_word_embeddings")],
)
def test_weights_that_were_saved_with_another_config_are_refused(original, directory, setting, value, named):
    edit_json(directory / "config.json", **{setting: value})
    with refused(f"differ in {named}"):
        read(directory, weights=original)


@pytest.mark.parametrize("key", ["decoder_start_token_id", "forced_bos_token_id"])
def test_old_weights_that_open_their_outputs_in_another_way_are_refused(original, directory, key):
    """Before generation_config.json, config.json held these, which choose a translator's language."""
    (directory / "generation_config.json").unlink()
    read(original, weights=directory)
    edit_json(directory / "config.json", **{key: 5})
    with refused(f"differ in {key}"):
        read(original, weights=directory)


@pytest.mark.parametrize(("scaled", "scale"), [(False, 1), (True, 32**-0.5)])
def test_transformers_5_says_separately_whether_logits_are_scaled(directory, scaled, scale):
    edit_json(directory / "config.json", tie_word_embeddings=True, scale_decoder_outputs=scaled)
    architecture = read(directory).architecture
    assert (architecture.tied, architecture.logit_scale) == (False, scale)


def test_decoding_comes_from_the_generation_config(directory):
    settings = {"num_beams": 3, "max_length": 41, "min_length": 6, "early_stopping": "never", "top_k": 5}
    edit_json(directory / "generation_config.json", **settings)
    found = read(directory).policy.defaults
    assert (found.beam_size, found.min_decode_length, found.max_decode_length) == (3, 5, 40)
    assert (found.early_stopping, found.temperature, found.top_k, found.truncate) == (2, 0, 0, False)


def test_an_old_config_holds_the_decoding_and_its_default_length_is_not_inherited(directory):
    (directory / "generation_config.json").unlink()
    edit_json(directory / "config.json", max_length=20, no_repeat_ngram_size=3)
    found = read(directory).policy.defaults
    assert (found.max_decode_length, found.no_repeat_ngram_size) == (1024, 3)


def test_a_trainers_steps_can_be_chosen(tmp_path):
    FORMS["trainer_directory"](tmp_path)
    assert read(tmp_path).source.step == 1000
    assert read(tmp_path, checkpoint_step=900).source.directory.endswith("checkpoint-900")
    assert read(tmp_path / "checkpoint-900").source.step == 900
    with refused("Its steps are 900, 1000"):
        read(tmp_path, checkpoint_step=1100)


def test_a_missing_tokenizer_can_be_named(original, directory):
    for name in ("tokenizer.json", "spiece.model", "tokenizer_config.json", "special_tokens_map.json"):
        (directory / name).unlink()
    with refused("has no tokenizer"):
        read(directory)
    alone = shutil.copy(original / "spiece.model", directory / "mine.model")
    for given in (original, original / "tokenizer.json", alone):
        assert read(directory, vocabulary=given).vocabulary.size == read(original).vocabulary.size
    with refused("not a SentencePiece model"):
        read(directory, vocabulary=directory / "model.safetensors")


def test_tokens_added_without_resizing_the_embedding_are_refused(directory):
    description = json.loads((directory / "tokenizer.json").read_text())
    tokens = [{"id": 1000 + number, "content": f"<{number}>"} for number in range(40)]
    edit_json(directory / "tokenizer.json", added_tokens=description["added_tokens"] + tokens)
    with refused("the embedding has"):
        read(directory)


def test_partial_or_ambiguous_weights_are_refused(directory):
    state = state_of(directory)
    for content, message in (
        ({name: value for name, value in state.items() if "block.1" not in name}, "missing: encoder.block.1"),
        ({"teacher": state, "student": state}, "several sets of tensors: teacher, student"),
        ({"fc.weight": torch.ones(2, 2)}, "does not hold a T5"),
        ({"epoch": 3}, "holds no model weights"),
    ):
        torch.save(content, directory / "last.pt")
        with refused(message):
            read(directory, weights=directory / "last.pt")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"r": 8}, "misshapen"), ({"peft_type": "IA3"}, "with IA3"), ({"init_lora_weights": "pissa"}, "pissa")],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, message):
    form = FORMS["lora"](tmp_path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    with refused(message):
        read(form.source, **form.options)


def test_an_unknown_setting_of_an_adapter_stops_the_export(tmp_path):
    form = FORMS["lora"](tmp_path)
    assert read(form.source, **form.options).source.notes == ()
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_next_years_method=True)
    with refused("--ignore_setting=use_next_years_method"):
        read(form.source, **form.options)


def test_an_adapter_beside_a_config_json_is_still_merged(tmp_path):
    form = FORMS["dora_that_names_its_base"](tmp_path)
    merged = read(form.source).tensors["lm_head"].read()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "base" / name, form.source)
    np.testing.assert_array_equal(read(form.source).tensors["lm_head"].read(), merged)
    shutil.rmtree(tmp_path / "base")
    with refused("may or may not have it merged in"):
        read(form.source)


def test_a_trainers_other_files_do_not_make_it_an_elmo(tmp_path):
    FORMS["trainer_directory"](tmp_path)
    for name in ("run_options.json", "options.json", "features.hdf5"):
        (tmp_path / name).write_text('{"epochs": 3}')
        assert read(tmp_path).source.step == 1000
