"""A program written against a released main keeps working. Only the breaks named below are allowed."""

import dataclasses
import json
from pathlib import Path

import onnx
import pytest

import t5_export
from t5_export.cli import export, gin_job
from tests import public_surface
from tests.runtime.server.harness import serving

SURFACES = {
    path.stem: json.loads(path.read_text())
    for path in sorted((Path(public_surface.__file__).parent / "data").glob("surface_*.json"))
}
# Deliberate breaks, each with its row in the changelog.
NOW_BY_KEYWORD = {"Decoding", "QualityGate"} | {
    f"{name}Exporter" for name in ("SavedModel", "Estimator", "Onnx", "Triton", "Elmo")
}
NEW_DEFAULTS = {name: {"dtype='float32'": "dtype='auto'"} for name in ("load", "TritonExporter")}
WITHDRAWN_CHOICES = {("upload", "container"): {"prebuilt"}}
EXPORT_BINDINGS = {
    "model_dir": "a",
    "export_dir": "b",
    "target": "onnx",
    "engine": "native",
    "quantize": "int8",
    "instance_key": True,
    "checkpoint_step": 3,
    "vocabulary": "c",
    "weights": "d",
    "module_import": ("e",),
    "verify_inputs": "f",
    "reuse": True,
}
GIN_FILES = "export onnx triton estimator int8 int4 beam_search sampling elmo_pooled"
TEXT, TEXTS = ("string", 1), ("string", 2)
SIGNATURES = {
    "serving_default": (["inputs"], {"inputs": TEXT, "outputs": TEXT}),
    "embed": (["inputs"], {"embeddings": ("float32", 2)}),
    "generate": (
        ["inputs", "options"],
        {"outputs": TEXTS, "scores": ("float32", 2), "truncated": ("bool", 1)}
        | dict.fromkeys(["input_tokens", "output_tokens"], ("int32", 1)),
    ),
    "score": (
        ["inputs", "targets"],
        {"scores": ("float32", 1), "targets": TEXT, "token_log_probs": ("float32", 2)}
        | dict.fromkeys(["input_ids", "target_ids", "top_ids"], ("int32", 2)),
    ),
}
METHODS = {
    "predict": ["texts", "**options"],
    "generate": ["texts", "**options"],
    "score": ["texts", "targets"],
    "embed": ["texts"],
    "run": ["signature", "inputs"],
}


def assert_takes(now, released):
    """The old parameters keep their places and defaults, and any new one is optional."""
    by_place = [name for name in released if not name.startswith("*")]
    assert now[: len(by_place)] == by_place
    assert set(released) <= set(now)
    assert all("=" in name or name.startswith("**") for name in set(now) - set(released))


def job(**flags):
    return gin_job.build({flag.name: None for flag in export.FLAGS} | flags)


@pytest.fixture(params=SURFACES)
def released(request):
    return SURFACES[request.param]


def test_public_names_take_their_released_arguments(released):
    for name, arguments in released["callables"].items():
        for old, new in NEW_DEFAULTS.get(name, {}).items():
            arguments = [argument.replace(old, new) for argument in arguments]
        if name in NOW_BY_KEYWORD:
            arguments = [f"*{argument.lstrip('*')}" for argument in arguments]
        assert_takes(public_surface.parameters(getattr(t5_export, name)), arguments)


def test_errors_keep_their_base_and_exit_status(released):
    assert public_surface.describe()["errors"].items() >= released["errors"].items()
    assert all(issubclass(getattr(t5_export, name), t5_export.ExportError) for name in released["errors"])


def test_commands_keep_their_flags_and_their_choices(released):
    for command, flags in released["commands"].items():
        now = public_surface.flags_of(command)
        for flag, values in flags.items():
            withdrawn = WITHDRAWN_CHOICES.get((command, flag), set()) & set(values)
            assert set(values) - set(now[flag]) == withdrawn, (command, flag)


def test_gin_binds_every_released_argument(released):
    for name in filter(lambda name: name[0].isupper(), released["callables"]):
        bindings = [f"{name}.{argument.lstrip('*')}" for argument in released["callables"][name]]
        assert job(gin_param=bindings).gin_config.replace(" ", "").split() == bindings


def test_gin_binds_the_export_and_finds_the_packaged_files():
    chosen = job(gin_param=[f"export.{name} = {value!r}" for name, value in EXPORT_BINDINGS.items()]).settings
    assert dataclasses.asdict(chosen).items() >= EXPORT_BINDINGS.items()
    references = {"exporter": "OnnxExporter", "decoding": "Decoding", "quality_gate": "QualityGate"}
    chosen = job(gin_param=[f"export.{name} = @{kind}()" for name, kind in references.items()]).settings
    assert {name: type(getattr(chosen, name)).__name__ for name in references} == references
    assert all(job(gin_file=[f"{name}.gin"]).gin_config for name in GIN_FILES.split())


def test_a_result_keeps_its_attributes(exports):
    result = exports["onnx"]
    for name in ("path", "report", "target", "engine", "size", "signatures", "notes", "reused"):
        assert hasattr(result, name)
    assert result.report.passed and result.report.oracle and result.report.checks[0].detail


def test_a_loaded_model_keeps_its_methods_and_signatures(loaded):
    for name, released in METHODS.items():
        assert_takes(public_surface.parameters(getattr(loaded, name)), released)
    for name, (inputs, outputs) in SIGNATURES.items():
        signature = loaded.signatures[name]
        assert sorted(signature.inputs) == inputs
        found = {key: (spec.dtype, len(spec.shape)) for key, spec in signature.outputs.items()}
        assert found.items() >= outputs.items()


def test_the_onnx_runtime_keeps_its_own_methods(runtimes):
    model = runtimes["onnx"]
    assert_takes(public_surface.parameters(type(model)), ["directory", "threads=None", "providers=None"])
    assert_takes(public_surface.parameters(model.stream), ["text", "**options"])
    assert_takes(public_surface.parameters(model.warm_up), [])


def test_the_documented_graphs_keep_their_inputs_and_outputs(exports):
    def tensors(values):
        types = ((value.name, value.type.tensor_type) for value in values)
        return {name: (onnx.TensorProto.DataType.Name(t.elem_type), len(t.shape.dim)) for name, t in types}

    def caches(kind):
        return {f"{kind}.{layer}.{part}": ("FLOAT", 4) for layer in range(2) for part in ("keys", "values")}

    encoder, decoder = (
        onnx.load(f"{exports['onnx'].path}/{name}.onnx", load_external_data=False).graph
        for name in ("encoder", "decoder")
    )
    ids, numbers = ("INT64", 2), ("FLOAT", 2)
    assert tensors(encoder.input) == {"input_ids": ids, "attention_mask": ids}
    assert tensors(encoder.output) == {"states": numbers} | caches("memory")
    step = {"ids": ids, "past_length": ("INT64", 0), "attention_mask": ids}
    assert tensors(decoder.input) == step | caches("past") | caches("memory")
    assert tensors(decoder.output) == {"unscaled_logits": numbers, "logit_scales": numbers} | caches(
        "present"
    )


def test_the_server_keeps_its_routes(exports):
    models = ["/v1/models/t5", "/v1/models/t5/versions/1"]
    with serving(exports["onnx"].path, "--port=0") as server:
        for path in ["/health", *models, *(f"{model}/metadata" for model in models)]:
            assert server.call(path)[0] == 200, path
        for path in ["/predict", *(f"{model}:predict" for model in models)]:
            assert "outputs" in server.call(path, {"instances": ["a"]})[1]["predictions"][0]
            assert "outputs" in server.call(path, {"inputs": ["a"]})[1]["outputs"]
