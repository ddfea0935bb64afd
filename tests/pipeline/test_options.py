"""Whatever Python or gin passes for an option, the answer is an export or an error that names the cause."""

import dataclasses

import pytest

import t5_export
from t5_export import exporters, sources
from t5_export.pipeline import exporting, settings

ODD_VALUES = (None, -1, 1.5, float("nan"), True, "", "x", "\0", b"x", [], [1], ["x"], {"x": 1}, object())
NAMES = sorted(
    {field.name for field in dataclasses.fields(settings.ExportSettings)} | settings.DECODING_NAMES
)


class Accepted(Exception):
    pass


@pytest.fixture(scope="module")
def model(checkpoint):
    return sources.read(settings.ExportJob(settings.ExportSettings(model_dir=str(checkpoint))).source_request)


@pytest.fixture
def export(monkeypatch, model, tmp_path):
    """Goes as far as the writing."""

    def accept(*_):
        raise Accepted

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "read", lambda *_: model)
    monkeypatch.setattr(exporting, "_first_verified", accept)
    return lambda export_dir="out", **options: t5_export.export("model", export_dir, **options)


@pytest.mark.parametrize("name", NAMES)
def test_any_value_of_an_option_is_taken_or_refused(export, name):
    for value in ODD_VALUES:
        with pytest.raises((Accepted, t5_export.InputError)):
            export(**{name: value})


@pytest.mark.parametrize("kind", exporters.REGISTRY.values())
def test_any_value_of_an_exporters_field_is_taken_or_refused(export, kind):
    for field in dataclasses.fields(kind):
        for value in ODD_VALUES:
            with pytest.raises((Accepted, t5_export.InputError)):
                export(exporter=kind(**{field.name: value}))


@pytest.mark.parametrize("options", [{"reuse": "no"}, {"instance_key": "no"}, {"verify_inputs": [1]}])
def test_a_wrong_type_is_not_taken_for_something_else(export, options):
    with pytest.raises(t5_export.InputError, match=f"{next(iter(options))} must be"):
        export(**options)


def test_an_encoder_takes_no_choices(model):
    encoder = dataclasses.replace(
        model,
        architecture=dataclasses.replace(
            model.architecture, decoder=dataclasses.replace(model.architecture.decoder, layers=())
        ),
    )
    with pytest.raises(t5_export.InputError, match="no decoder to rank with"):
        encoder.with_decoding(t5_export.Decoding(choices=["yes", "no"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": ["a b", "a  b"]}, "the same tokens"),
        ({"choices": ["yes", "是"]}, "vocabulary lacks"),
        ({"choices": ["a", "a a a a"], "decode_length_limit": 3}, "a choice has 5 tokens"),
        ({"target_prefix": "{"}, "vocabulary lacks"),
        ({"target_prefix": "a a a", "max_decode_length": 3}, "no room"),
        ({"sequence_bias": [[[10**6], 1.0]]}, "has the id 1000000"),
    ],
)
def test_what_the_model_could_never_write_is_refused_at_export(export, options, cause):
    with pytest.raises(t5_export.InputError, match=cause):
        export(**options)


def test_none_means_the_default(export):
    with pytest.raises(Accepted):
        export(**dict.fromkeys(set(NAMES) - {"export_dir"}))


def test_a_named_exporter_keeps_its_precision_under_another_target(in_process, checkpoint, tmp_path):
    gate = t5_export.QualityGate(min_top_token_agreement=0.5, max_divergence=1.0)
    exporter = t5_export.OnnxExporter(quantize="int8")
    result = t5_export.export(
        checkpoint,
        tmp_path / "models",
        exporter=exporter,
        target="triton",
        quality_gate=gate,
        max_decode_length=4,
    )
    assert result.target == "triton" and "top-token agreement" in str(result.report)
