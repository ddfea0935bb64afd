"""The gin names that the installed t5 and Mesh-TF define, read from their source.

Importing them would take ten seconds and TensorFlow; a copied list would go stale.
"""

import ast
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

# The configurables of these modules only build a graph. None of them opens a file to do so.
MODEL_MODULES = tuple(
    f"mesh_tensorflow.{name}"
    for name in (
        "beam_search",
        "layers",
        "transformer.adaptive_softmax",
        "transformer.evolved_transformer",
        "transformer.fixup_layers",
        "transformer.funnel_transformer",
        "transformer.heterogeneous_moe",
        "transformer.memory_layers",
        "transformer.moe",
        "transformer.transformer",
        "transformer.transformer_layers",
        "transformer.universal_transformer",
        "transformer.vocab_embeddings",
    )
)
_PACKAGES = ("mesh_tensorflow", "t5")

NOT_A_LITERAL = object()


@dataclasses.dataclass(frozen=True)
class Configurable:
    selector: str  # In full. A method's is Class.method, as Mesh-TF registers it.
    defaults: Mapping[str, Any]  # Every argument, with NOT_A_LITERAL where the source gives no plain value.

    @property
    def name(self) -> str:
        return self.selector.rpartition(".")[2]

    def matches(self, selector: str) -> bool:
        """Gin lets a selector leave out any leading part."""
        return f".{self.selector}".endswith(f".{selector}")


def model_part(selector: str) -> Configurable | None:
    """The layer, stack or other building block that `selector` names."""
    return next((part for part in _model_parts() if part.matches(selector)), None)


def find(selector: str) -> list[Configurable]:
    return [configurable for configurable in _everything() if configurable.matches(selector)]


@functools.cache
def macro_names() -> frozenset[str]:
    """The macros of the gin files that t5 and Mesh-TF ship."""
    paths = [path for package in _installed() for path in _root(package).rglob("*.gin")]
    return frozenset(name for path in paths for name in re.findall(r"(?m)^(\w+) *=", path.read_text("utf-8")))


@functools.cache
def _model_parts() -> list[Configurable]:
    return [part for part in _read(MODEL_MODULES) if part.selector.startswith("mesh_tensorflow.")]


@functools.cache
def _everything() -> list[Configurable]:
    return _read(
        ".".join((package, *path.relative_to(_root(package)).with_suffix("").parts))
        for package in _installed()
        for path in sorted(_root(package).rglob("*.py"))
        if not path.stem.endswith("_test") and b"@gin." in path.read_bytes()
    )


def _installed() -> list[str]:
    return [package for package in _PACKAGES if importlib.util.find_spec(package)]


def _root(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent


def _read(modules: Iterable[str]) -> list[Configurable]:
    definitions = dict(pair for module in modules for pair in _definitions(module))
    classes = {node.name: node for node in definitions.values() if isinstance(node, ast.ClassDef)}
    return [
        Configurable(selector, _defaults(node, classes))
        for selector, node in definitions.items()
        if any(ast.unparse(decorator).startswith("gin.") for decorator in node.decorator_list)
    ]


def _definitions(module: str) -> Iterator[tuple[str, ast.ClassDef | ast.FunctionDef]]:
    package, *parts = module.split(".")
    for node in ast.parse(_root(package).joinpath(*parts).with_suffix(".py").read_bytes()).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield f"{module}.{node.name}", node
        if isinstance(node, ast.ClassDef):
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            yield from ((f"{node.name}.{method.name}", method) for method in methods)


def _defaults(node: ast.ClassDef | ast.FunctionDef, classes: Mapping[str, ast.ClassDef]) -> dict[str, Any]:
    if isinstance(node, ast.FunctionDef):
        names = [argument.arg for argument in node.args.args]
        literals = zip(reversed(names), map(_literal, reversed(node.args.defaults)), strict=False)
        return dict.fromkeys(names, NOT_A_LITERAL) | dict(literals)
    init = next((m for m in node.body if isinstance(m, ast.FunctionDef) and m.name == "__init__"), None)
    defaults: dict[str, Any] = {}
    if init is None or init.args.kwarg:
        for base in node.bases:
            if parent := classes.get(ast.unparse(base).rpartition(".")[2]):
                defaults |= _defaults(parent, classes)
    return defaults | (_defaults(init, classes) if init else {})


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return NOT_A_LITERAL
