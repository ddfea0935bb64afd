"""The layers of docs/architecture.md."""

import ast
import collections
import sys
from pathlib import Path

import pytest

import t5_export

PACKAGE = Path(t5_export.__file__).parent
# Each imports only from those after it.
LAYERS = [
    *("__init__", "main", "cli", "pipeline", "bulk", "deployment", "exporters", "verification"),
    *("quantization", "sources", "mesh_tf", "artifacts", "tf_files", "reference", "models", "system"),
    *("errors", "runtime"),
]
RUNTIME_LAYERS = [
    *("__init__", "serve", "server", "model", "processing", "documents", "scheduling", "decoding"),
    *("backends", "description", "text", "versions", "machine", "api"),
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_layer():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        yield from ((layer, name) for name in imports_of(path))


def test_every_part_of_the_package_is_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts == set(LAYERS)


def test_a_layer_imports_only_from_those_below_it():
    ours = [(layer, name) for layer, name in imports_by_layer() if name.startswith("t5_export.")]
    upward = [
        (layer, name) for layer, name in ours if name.split(".")[1] not in LAYERS[LAYERS.index(layer) :]
    ]
    assert ours and not upward


def runtime_imports():
    """For each relative import: the part of runtime/ that has it, and the part that it names."""
    for path in (PACKAGE / "runtime").rglob("*.py"):
        *folders, _ = parts = path.relative_to(PACKAGE / "runtime").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                named = [
                    *folders[: len(folders) + 1 - node.level],
                    *filter(None, (node.module or "").split(".")),
                ]
                yield parts[0], [*named, alias.name][0]


def test_the_runtime_has_layers_of_its_own():
    parts = {path.stem for path in (PACKAGE / "runtime").iterdir() if path.stem != "__pycache__"}
    assert parts == set(RUNTIME_LAYERS)
    imports = set(runtime_imports())
    assert not {
        (own, other) for own, other in imports if other not in RUNTIME_LAYERS[RUNTIME_LAYERS.index(own) :]
    }
    assert {other for own, other in imports if own == "documents"} == {"documents", "api"}


def test_sources_and_exporters_meet_only_in_the_neutral_description():
    assert not [name for layer, name in imports_by_layer() if layer == "exporters" and ".sources" in name]


@pytest.mark.parametrize("package", ["t5", "mesh_tensorflow", "seqio"])
def test_one_layer_imports_the_training_libraries(package):
    assert {layer for layer, name in imports_by_layer() if name.partition(".")[0] == package} == {"mesh_tf"}


def test_the_runtime_needs_only_what_its_requirements_name():
    packages = {name.partition(".")[0] for layer, name in imports_by_layer() if layer == "runtime"}
    assert packages - sys.stdlib_module_names == {
        "_cffi_backend",
        "aiohttp",
        "babel",
        "google",
        "jinja2",
        "llguidance",
        "msgspec",
        "numpy",
        "onnxruntime",
        "prometheus_client",
        "sentencepiece",
        "torch",
        "triton",
    }


def test_the_numpy_pass_shares_no_code_with_the_graphs():
    ours = {name for name in imports_of(PACKAGE / "reference" / "transformer.py") if "t5_export" in name}
    assert {name.rpartition(".")[2] for name in ours} == {"Architecture", "AttentionSpec", "Buckets", "Stack"}


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in (PACKAGE.parent / "docs").glob("*.md"))
    assert [name for name in t5_export.__all__ if not (getattr(t5_export, name) and name in manual)] == []


def test_a_class_name_has_one_meaning():
    """The server's and bulk work's own names stay within their folders."""
    names = collections.Counter(
        node.name
        for path in PACKAGE.rglob("*.py")
        if not {"server", "bulk"} & set(path.relative_to(PACKAGE).parts)
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    for_each_graph, also_in_the_oracle = {"Encoder", "Decoder", "Layers"}, {"Search", "Hypothesis"}
    assert {name for name, count in names.items() if count > 1} <= for_each_graph | also_in_the_oracle
