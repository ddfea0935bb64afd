"""The import directions of docs/architecture.md."""

import ast
import sys
from pathlib import Path

import pytest

import t5_export

ROOT = Path(t5_export.__file__).parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(module):
    """The top-level parts of the package that import `module`."""
    return {
        path.relative_to(ROOT).parts[0].removesuffix(".py")
        for path in ROOT.rglob("*.py")
        if any(f"{name}.".startswith(f"{module}.") for name in imports_of(path))
    }


@pytest.mark.parametrize(
    ("module", "allowed"),
    [
        ("t5_export.sources", {"sources", "pipeline", "settings", "reverification", "serving", "cli"}),
        ("t5_export.exporters", {"exporters", "quantization", "pipeline", "settings", "cli"}),
        ("t5_export.serving", {"serving", "pipeline", "cli"}),
        ("t5_export.pipeline", {"__init__", "cli"}),
        ("t5_export.cli", {"cli", "main", "__init__"}),
        ("absl.flags", {"cli", "main"}),
        ("gin", {"cli", "gin_syntax", "upstream", "sources"}),
        ("torch", {"sources", "verification"}),
    ],
)
def test_only_these_parts_import(module, allowed):
    assert set() < importers(module) <= allowed


def test_the_runtime_needs_only_what_its_requirements_name():
    packages = {
        name.partition(".")[0] for path in (ROOT / "runtime").glob("*.py") for name in imports_of(path)
    }
    assert packages - sys.stdlib_module_names == {"numpy", "onnxruntime", "sentencepiece"}


def test_the_numpy_pass_shares_no_code_with_the_graphs():
    ours = {
        name for name in imports_of(ROOT / "verification" / "numpy_t5.py") if name.startswith("t5_export")
    }
    assert ours == {"t5_export.model.Architecture"}


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in (ROOT.parent / "docs").glob("*.md"))
    assert [name for name in t5_export.__all__ if not (getattr(t5_export, name) and name in manual)] == []
