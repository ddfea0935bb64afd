"""How flags and gin become a job."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import t5_export
from t5_export import exporters
from t5_export.cli import export, gin_files, gin_job


def build(**given):
    return gin_job.build({flag.name: None for flag in export.FLAGS} | given)


def exporter_of(job):
    chosen = job.settings
    return exporters.choose(
        "t5",
        chosen.exporter,
        job.configured_exporters,
        chosen.target,
        chosen.engine,
        quantize=chosen.quantize,
    )


def test_the_packaged_default_names_t5_small():
    assert build(gin_file=["export.gin"]).settings.model_dir == "google-t5/t5-small"


@pytest.mark.parametrize("name", sorted(path.name for path in gin_files.packaged_dir().glob("*.gin")))
def test_every_packaged_file_binds_something(name):
    assert dataclasses.replace(build(gin_file=[name]), gin_config="") != build()


def test_a_flag_beats_a_param_and_a_param_beats_a_file():
    assert build(gin_file=["beam_search.gin"]).settings.decoding.beam_size == 4
    given = {"gin_file": ["beam_search.gin"], "gin_param": ["Bitransformer.decode.beam_size = 3"]}
    assert build(**given).settings.decoding.beam_size == 3
    assert build(**given, beam_size=2).settings.decoding.beam_size == 2


def test_the_later_spelling_of_a_choice_wins():
    assert exporter_of(build(gin_file=["onnx.gin", "int8.gin"])) == t5_export.OnnxExporter(quantize="int8")
    assert exporter_of(build(gin_file=["onnx.gin"], target="saved_model")) == t5_export.SavedModelExporter()
    assert (
        exporter_of(
            build(gin_file=["onnx.gin", "int8.gin"], gin_param=["OnnxExporter.quantize='int4'"])
        ).quantize
        == "int4"
    )
    assert (
        exporter_of(build(engine="estimator", gin_param=["EstimatorExporter.batch_size=3"])).batch_size == 3
    )


def test_t5s_own_bindings_set_the_decoding():
    params = [
        "Bitransformer.decode.alpha = 0.9",
        "utils.run.sequence_length = {'inputs': 64, 'targets': %N}",
        "N = 9",
    ]
    chosen = build(gin_param=params).settings.decoding
    assert (chosen.length_penalty, chosen.max_input_length, chosen.max_decode_length) == (0.9, 64, 9)


def test_an_operative_config_gives_its_directory_and_never_runs_code_or_samples(tmp_path):
    (tmp_path / "operative_config.gin").write_text(
        "import antigravity_that_is_gone\nBitransformer.decode.temperature = 1.0\n"
        "Bitransformer.decode.beam_size = 2\nmy_own_preprocessor.rate = 3\n"
    )
    chosen = build(gin_file=[str(tmp_path / "operative_config.gin")]).settings
    assert (chosen.model_dir, chosen.decoding.beam_size, chosen.decoding.temperature) == (
        str(tmp_path),
        2,
        None,
    )


def test_a_file_from_windows_with_an_include_and_odd_text_is_read(tmp_path):
    text = (
        "include 'int8.gin'\r\n\r\nDecoding.prefix = \"%ä @x 'y': \"  # ü\r\nexport.model_dir = 'my runs/qa'"
    )
    (tmp_path / "my job.gin").write_bytes(text.encode("utf-8-sig"))
    chosen = build(gin_file=["my job.gin"], gin_location_prefix=[str(tmp_path)]).settings
    assert (chosen.quantize, chosen.decoding.prefix, chosen.model_dir) == (
        "int8",
        "%ä @x 'y': ",
        "my runs/qa",
    )


@pytest.mark.parametrize(
    ("param", "message"),
    [
        ("Decodng.beam_size = 2", "Did you mean Decoding"),
        ("Decoding.beams_size = 2", "Did you mean beam_size"),
        ("Decoding.num_beams = 2", "called beam_size"),
        ("export.exporter = @OnxExporter()", "OnxExporter"),
        ("export.exporter = @OnnxExporter", r"end its reference with \(\)"),
        ("export.model_dir = runs/qa", "quotes around text"),
        ("export.model_dir = %WHERE", "%WHERE is not defined"),
        ("export.model_dir = 3", "must be a path"),
        ("QualityGate.min_top_token_agreement = 90", "from 0 to 1"),
        ("include 'nowhere.gin'", "no gin file nowhere.gin"),
        ("A = %A\nDecoding.prefix = %A", "without end"),
        ("Decoding.prefix = " + "[" * 5000, "nested|not valid gin"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(param, message):
    with pytest.raises(t5_export.InputError, match=message):
        build(gin_param=[param])


def test_a_file_that_includes_itself_or_is_huge_is_refused(tmp_path):
    (tmp_path / "loop.gin").write_text("include 'loop.gin'")
    (tmp_path / "huge.gin").write_text("#" * 2**21)
    for name, message in (("loop.gin", "without end"), ("huge.gin", "larger than the limit")):
        with pytest.raises(t5_export.InputError, match=message):
            build(gin_file=[str(tmp_path / name)])


HOST = """
import sys
from absl import flags
import t5_export
assert "model_dir" not in flags.FLAGS
def import_t5():
    t5_export.patch_t5()
    import t5.models.mesh_transformer_main
steps = [t5_export.define_flags, import_t5]
for step in steps[::{order}]:
    step()
flags.FLAGS(sys.argv)
import gin
gin.parse_config("Bitransformer.decode.beam_size = 7\\nDecoding.top_k = 3")
gin.finalize()
before = gin.config_str()
print(t5_export.export_from_flags().path)
assert gin.config_is_locked() and gin.config_str() == before
"""


@pytest.mark.parametrize(
    "order", [pytest.param(1, marks=pytest.mark.in_ci), pytest.param(-1, marks=pytest.mark.thorough)]
)
def test_our_flags_live_beside_t5s_and_a_kernels(checkpoint, tmp_path, order):
    import json

    flags = [
        "-f",
        "kernel.json",
        f"--model_dir={checkpoint}",
        f"--export_dir={tmp_path}",
        "--gin_file=onnx.gin",
    ]
    done = subprocess.run(
        [sys.executable, "-c", HOST.format(order=order), *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    record = json.loads((Path(done.stdout.split("\n")[-2]) / "t5_export.json").read_text())
    assert record["decoding"]["defaults"]["temperature"] == 0  # t5's own flag defaults to sampling.


@pytest.mark.parametrize(
    "heading", ["# Parameters for decoding", f"# Parameters for Decoding:\n# {'=' * 78}"]
)
def test_a_comment_does_not_make_an_operative_config(tmp_path, heading):
    (tmp_path / "job.gin").write_text(f"include 'int8.gin'\n{heading}\nDecoding.temperature = 0.5\n")
    chosen = build(gin_file=[str(tmp_path / "job.gin")]).settings
    assert (chosen.quantize, chosen.decoding.temperature, chosen.model_dir) == ("int8", 0.5, "")


def test_a_renamed_operative_config_is_known_by_gins_headings_and_keeps_its_includes(tmp_path):
    (tmp_path / "run.gin").write_text(
        f"include 'int8.gin'\n# Parameters for my_task:\n# {'=' * 78}\nmy_task.rate = 3\n"
        "Bitransformer.decode.temperature = 1.0\n"
    )
    chosen = build(gin_file=["export.gin", str(tmp_path / "run.gin")]).settings
    assert (chosen.quantize, chosen.decoding.temperature, chosen.model_dir) == ("int8", None, str(tmp_path))


def test_a_checkpoints_own_config_names_no_code_and_says_what_it_leaves_out(tmp_path, capsys):
    (tmp_path / "operative_config.gin").write_text("include 'int8.gin'\nexport.module_import = 'theirs'")
    chosen = build(gin_file=[str(tmp_path / "operative_config.gin")]).settings
    assert (chosen.quantize, chosen.module_import) == (None, ())
    said = capsys.readouterr().err
    assert "'int8.gin' is not followed" in said and "--module_import" in said


def test_t5s_span_objective_gives_the_length_that_it_spells_out():
    chosen = build(gin_file=["objectives/span.gin"]).settings.decoding
    assert (chosen.max_input_length, chosen.max_decode_length) == (512, None)


@pytest.mark.parametrize(
    ("params", "flags", "expected"),
    [
        (["Bitransformer.decode.beam_size = 'x'"], {"beam_size": 2}, {"beam_size": 2}),
        (["Decoding.beam_size = 4"], {"temperature": 0.5}, {"beam_size": 1, "temperature": 0.5}),
        (
            ["Decoding.temperature = 1\nDecoding.top_k = 5"],
            {"beam_size": 3},
            {"temperature": 0, "beam_size": 3},
        ),
        (["Decoding.temperature = 1\nDecoding.top_p = 0.5"], {"temperature": 0.0}, {"temperature": 0}),
        (["Decoding.beam_size = 4\nDecoding.n_best = 3"], {"beam_size": 8}, {"n_best": 3}),
        (["Decoding.min_decode_length = 9"], {"max_decode_length": 4}, {"min_decode_length": 4}),
        (["export.decoding = @a/Decoding()", "a/Decoding.beam_size = 4"], {"beam_size": 2}, {"beam_size": 2}),
        (["Decoding.choices = ['a', 'b']"], {"choice": ["c", "d"]}, {"choices": ["c", "d"]}),
    ],
)
def test_a_flag_overrules_whatever_it_contradicts(params, flags, expected):
    chosen = build(gin_param=params, **flags).settings.decoding
    assert dataclasses.asdict(chosen).items() >= expected.items()


@pytest.mark.parametrize(
    ("params", "target"),
    [
        (["export.exporter = @OnnxExporter()", "OnnxExporter.quantize = 'int8'"], "triton"),
        (["export.exporter = @OnnxExporter()", "OnnxExporter.quantize = 'int8'"], "saved_model"),
        (["OnnxExporter.quantize = 'int8'"], "triton"),
        (["export.quantize = 'int8'", "SavedModelExporter.quantize = 'none'"], "onnx"),
    ],
)
def test_a_precision_survives_a_change_of_target(params, target):
    exporter = exporter_of(build(gin_param=params, target=target))
    assert (exporter.target, exporter.quantize) == (target, "int8")


def test_a_setting_that_the_chosen_exporter_lacks_is_refused_or_noted():
    keyed = t5_export.SavedModelExporter(instance_key=True)
    with pytest.raises(t5_export.InputError, match="OnnxExporter does not take instance_key"):
        exporters.choose("t5", keyed, (), "onnx", None, instance_key=None)
    job = build(gin_param=["OnnxExporter.quantize = 'int8'"])
    [note] = exporters.notes_on_unused(exporter_of(job), job.configured_exporters)
    assert "OnnxExporter.quantize = 'int8' is not used" in note
