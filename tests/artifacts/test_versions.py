"""The numbers that versions get, and what an export says of the version before it."""

import os
import shutil

import pytest

import t5_export
from t5_export.artifacts import changes, manifest, publishing


@pytest.fixture
def publish(exports, tmp_path):
    def run(edit=lambda record: None):
        destination = publishing.Destination(str(tmp_path / "prod"))
        with destination.staging() as staged:
            edit(record := manifest.read(exports["onnx"].path))
            manifest.write(staged, record)
            return destination.publish(staged)

    return run


def test_a_number_is_never_used_again(publish, tmp_path):
    for number in "123":
        version = publish()
        assert os.path.basename(version) == number
        shutil.rmtree(version)
    assert len(os.listdir(tmp_path / "prod")) == 1


def test_lost_outputs_and_signatures_are_told(publish):
    def impoverish(record):
        del record["signatures"]["rank"]
        record["signatures"]["serving_default"] = "inputs -> outputs, mood"

    assert changes.since_previous(publish()) == ()
    assert changes.since_previous(publish()) == ("Its signatures and settings are those of version 1.",)
    head, *lines, warning = map(str.strip, changes.since_previous(publish(impoverish)))
    assert (head, "--reload" in warning) == ("Changed since version 2:", True)
    assert sorted(lines) == [
        "lost the signature rank",
        "serving_default gained the outputs mood",
        "serving_default lost the outputs inputs",
    ]


def test_export_says_which_settings_have_changed(publish, checkpoint, tmp_path, in_process):
    publish()
    result = t5_export.export(checkpoint, tmp_path / "prod", target="onnx", max_decode_length=4)
    assert "Changed since version 1:\n  max_decode_length: 16 -> 4\n" in repr(result)


def test_an_architecture_with_one_set_of_sizes_is_compared_by_its_meaning(publish):
    def as_format_3(record, d_ff):
        kept = {name: record["architecture"][name] for name in ("vocab_size", "activation", "logit_scale")}
        sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": d_ff, "encoder_layers": 2}
        record["architecture"] = kept | sizes | {"decoder_layers": 2, "gated": False, "tied": True}

    publish(lambda record: as_format_3(record, d_ff=48))
    lines = changes.since_previous(publish())
    assert lines[1:] == ("  encoder.d_ff: 48 -> 64", "  decoder.d_ff: 48 -> 64")
