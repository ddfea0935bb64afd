"""Takes from a Mesh-TF operative config what builds the model, and nothing else.

The file is a stranger's data. Its imports are not run, its tasks and paths are not kept, and the
config that goes on to Mesh-TF can name only Mesh-TF's own layers.
"""

import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding, GinReference, Macro
from t5_export.system import files

FILE_NAME = re.compile(r"operative_config(?:-(\d+))?\.gin")
STACKS = ("encoder", "decoder")

# Mesh-TF looks an activation's name up among all of its functions.
_ACTIVATIONS = (
    *("linear", "identity", "relu", "leaky_relu", "squared_relu", "gelu", "swish", "elu", "selu"),
    *("sigmoid", "tanh", "softplus", "square", "abs", "sin", "cos", "exp"),
)
_TRAINING_ONLY = re.compile(
    r"(\w*dropout_rate|label_smoothing|z_loss\w*|loss_(fn|denominator|on_targets_only)|recompute_grads"
    r"|teacher_checkpoint)"
)
_TRAINING_ONLY_PARTS = ("VarianceScalingInitializer", "clip_activation_gradient", "greedy_decode")

Key = tuple[str, str, str]  # Scope, configurable and argument.


def find_file(directory: str) -> str | None:
    """operative_config.gin, or else the newest of those that carry a step in their name."""
    matches = filter(None, map(FILE_NAME.fullmatch, files.list_dir(directory)))
    newest = max(matches, key=lambda match: int(match[1]) if match[1] else math.inf, default=None)
    return newest and os.path.join(directory, newest[0])


def only_bindings(statements: Sequence[gin_syntax.Statement]) -> list[Binding]:
    return [statement for statement in statements if isinstance(statement, Binding)]


def last_value(bindings: Sequence[Binding], configurables: Sequence[str], argument: str) -> Any:
    """What was last bound to the argument, in any scope."""
    matches = [b.value for b in bindings if b.configurable in configurables and b.argument == argument]
    return matches[-1] if matches else None


def references_in(value: Any) -> Iterator[GinReference | Macro]:
    if isinstance(value, GinReference | Macro):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from references_in(item)


def part_name(reference: Any) -> str | None:
    """The name of the Mesh-TF part behind a bare `@reference`: one with no scope and no call."""
    if not isinstance(reference, GinReference) or reference.evaluate:
        return None
    part = catalog.model_part(reference.name)
    return part.name if part else None


class ModelConfig:
    """The bindings that build a model, looked up by gin's rules."""

    def __init__(self, own: Sequence[Binding], users: Sequence[Binding] = (), imported: bool = False) -> None:
        """Macros are expanded already. With `imported`, layers may come from the user's own modules."""
        self.bindings: dict[Key, Binding] = {}
        self.unknown: list[Binding] = []  # Set, and of arguments that Mesh-TF does not have.
        # Training records every argument that it knows, so what such a config lacks had its default.
        self.from_training = last_value([*own, *users], ["make_layer_stack"], "layers") is not None
        for binding in own:
            self._take(binding)
        # In gin a scoped binding beats an unscoped one, and an operative config scopes nearly all.
        for binding in users:
            for scope in STACKS if not binding.scope else ():
                self.bindings.pop((scope, binding.configurable, binding.argument), None)
        for binding in users:
            self._take(binding)
        self.custom_layers = {name for b in self.bindings.values() for name in self._foreign(b, imported)}
        for binding in (*own, *users):
            if binding.configurable in self.custom_layers:
                self._foreign(binding, imported=False)
                self.bindings[binding.scope, binding.configurable, binding.argument] = binding

    def find(self, scope: str, configurable: str, argument: str) -> Binding | None:
        scoped = self.bindings.get((scope, configurable, argument))
        return scoped or self.bindings.get(("", configurable, argument))

    def get(self, scope: str, configurable: str, argument: str) -> Any:
        """The value in force, which is Mesh-TF's default where nothing is bound."""
        binding = self.find(scope, configurable, argument)
        return binding.value if binding else _part(configurable).defaults[argument]

    def set(self, scope: str, configurable: str, argument: str, value: Any) -> None:
        binding = Binding(scope, _part(configurable).selector, argument, value, "the checkpoint's shapes")
        self.bindings[scope, configurable, argument] = binding

    def set_default(self, scope: str, configurable: str, argument: str, value: Any) -> None:
        if not self.find(scope, configurable, argument):
            self.set(scope, configurable, argument, value)

    def remove(self, configurable: str, argument: str) -> None:
        self.bindings = {key: b for key, b in self.bindings.items() if key[1:] != (configurable, argument)}

    def __str__(self) -> str:
        return "".join(f"{binding}\n" for binding in self.bindings.values())

    def _take(self, binding: Binding) -> None:
        part = catalog.model_part(binding.selector)
        if part is None or part.name in _TRAINING_ONLY_PARTS or _TRAINING_ONLY.fullmatch(binding.argument):
            return
        if part.name == "beam_search" and binding.argument not in ("num_prefilter", "stop_early"):
            return
        if binding.argument not in part.defaults:
            if binding.value:
                self.unknown.append(binding)
            return
        key = (binding.scope, part.name, binding.argument)
        self.bindings[key] = dataclasses.replace(binding, selector=part.selector)

    def _foreign(self, binding: Binding, imported: bool) -> list[str]:
        """Refuses what could run code. Returns the names of the user's own layers."""
        _check_literals(binding, binding.argument, binding.value)
        names = []
        for reference in references_in(binding.value):
            if isinstance(reference, Macro):
                raise InputError(
                    f"{binding.location}: {binding.name} uses {reference}, which is not defined.\n"
                    f'Define it, as in --gin_param="{reference.name} = ...".'
                )
            selector = reference.name.rpartition("/")[2]
            if catalog.model_part(selector):
                continue
            if not imported or reference.evaluate or catalog.find(selector):
                raise InputError(
                    f"{binding.location}: {binding.name} names {reference}, which is not one of Mesh-TF's "
                    "layers.\nIf it is a layer of your own, pass its module as --module_import."
                )
            names.append(selector.rpartition(".")[2])
        return names


def _part(name: str) -> catalog.Configurable:
    part = catalog.model_part(name)
    assert part, name
    return part


def _check_literals(binding: Binding, argument: Any, value: Any) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _check_literals(binding, argument, item)
    elif isinstance(value, dict):
        for key, item in value.items():  # A layer's own arguments.
            _check_literals(binding, None, key)
            _check_literals(binding, key, item)
    elif isinstance(value, float | complex) and not math.isfinite(abs(value)):
        raise InputError(f"{binding.location}: {binding.name} must be finite.\nMend the config.")
    elif isinstance(value, str) and "activation" in str(argument) and value not in _ACTIVATIONS:
        raise InputError(
            f"{binding.location}: {value!r:.80} is not an activation.\nUse one of {', '.join(_ACTIVATIONS)}."
        )
