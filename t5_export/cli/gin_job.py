"""Turns flags and gin into a Job. This is the only module that touches gin's global state."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import gin

from t5_export import exporters
from t5_export.cli import precedence
from t5_export.cli.gin_files import GinReader, packaged_dir
from t5_export.errors import InputError
from t5_export.models.decoding import Decoding
from t5_export.pipeline import settings
from t5_export.pipeline.settings import ExportJob, ExportSettings
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding, GinReference, Macro
from t5_export.sources.mesh import bindings as mesh_bindings
from t5_export.verification.settings import QualityGate

_GIN_FLAGS = ("gin_file", "gin_param", "gin_location_prefix")


def _classes() -> dict[str, Any]:
    return {"export": ExportSettings, "Decoding": Decoding, "QualityGate": QualityGate, **exporters.REGISTRY}


@functools.cache
def register() -> dict[str, Any]:
    """Makes our names known to gin, and returns a maker of a gin-configured instance for each."""

    def maker(name: str, cls: Any) -> Any:
        # Gin would otherwise subclass the dataclass, and its instances could not be pickled.
        def make(**fields: Any) -> Any:
            return cls(**fields)

        return gin.configurable(name, module="t5_export")(make)

    with gin.unlock_config():
        return {name: maker(name, cls) for name, cls in _classes().items()}


def build(options: Mapping[str, Any], is_embedded: bool = False) -> ExportJob:
    """`options` are the export flags. A host program's gin files may hold names that only it knows."""
    reader = GinReader(options["gin_location_prefix"] or (), _classes())
    if options["gin_location_prefix"] and not (options["gin_file"] or options["gin_param"] or is_embedded):
        raise InputError("--gin_location_prefix has no effect without gin.\nAdd --gin_file, or leave it out.")
    layers = [reader.read_file(name) for name in options["gin_file"] or ()]
    layers += [reader.read_param(text) for text in options["gin_param"] or ()]
    everything = [binding for layer in layers for binding in layer]
    upstream = [binding for binding in everything if not _is_ours(binding)]
    for binding in upstream:
        is_excused = is_embedded or reader.is_operative(binding)
        if binding.argument and not is_excused and not mesh_bindings.is_upstream_name(binding):
            raise InputError(
                f"{binding.location}: {binding.selector} is not a gin name of t5_export, t5 or Mesh-TF.\n"
                + settings.suggestion(binding.configurable, _classes())
            )
    macros = [binding for binding in everything if not binding.argument]
    ours = [_in_our_words(gin_syntax.expand_macros(layer + macros), reader) for layer in layers]
    bindings = precedence.combine(ours, _of_flags(options))
    if reader.operative_configs:
        bindings = _with_model_dir(bindings, os.path.dirname(reader.operative_configs[0]) or ".")
    flagged = {binding.argument for binding in _of_flags(options)}
    from_gin = frozenset(binding.argument for layer in (everything, *ours) for binding in layer) - flagged
    return dataclasses.replace(_evaluate(bindings), upstream_bindings=tuple(upstream), from_gin=from_gin)


def _is_ours(binding: Binding) -> bool:
    return bool(binding.argument) and binding.selector.removeprefix("t5_export.") in _classes()


def _in_our_words(layer: list[Binding], reader: GinReader) -> list[Binding]:
    """A slip in the user's own binding is kept, to be refused later unless a flag overrules it."""

    def is_beyond_us(binding: Binding) -> bool:
        is_from_t5 = isinstance(binding.value, GinReference) or reader.is_operative(binding)
        return is_from_t5 and not mesh_bindings.is_usable(binding)

    translated = [binding for binding in mesh_bindings.decoding_bindings(layer) if not is_beyond_us(binding)]
    return translated + [binding for binding in layer if _is_ours(binding)]


def _of_flags(options: Mapping[str, Any]) -> list[Binding]:
    given = {
        settings.FIELD_OF_FLAG.get(name, name): value
        for name, value in options.items()
        if value is not None and name not in _GIN_FLAGS
    }
    return [
        Binding("", "Decoding" if name in settings.DECODING_NAMES else "export", name, value)
        for name, value in given.items()
    ]


def _with_model_dir(bindings: list[Binding], directory: str) -> list[Binding]:
    """An operative config names its own model. That beats export.gin's example, but no user's choice."""
    example = str(packaged_dir() / "export.gin")
    kept = [b for b in bindings if not (b.name == "export.model_dir" and b.origin == example)]
    if any(binding.name == "export.model_dir" for binding in kept):
        return kept
    return [Binding("", "export", "model_dir", directory), *kept]


def _check(binding: Binding) -> None:
    arguments = {field.name for field in dataclasses.fields(_classes()[binding.configurable])}
    if binding.argument not in arguments:
        raise InputError(
            f"{binding.location}: {binding.configurable} has no argument {binding.argument}.\n"
            + settings.suggestion(binding.argument, arguments)
        )
    if isinstance(binding.value, Macro):
        raise InputError(
            f"{binding.location}: the macro {binding.value} is not defined.\nDefine it with a --gin_param."
        )


def _import_modules(names: Any) -> None:
    sys.path.append(os.getcwd())  # As `python -m` has it; the t5-export script does not.
    for name in ExportSettings(module_import=names).module_import:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(
                f"cannot import {name}: {error}.\nCheck --module_import and PYTHONPATH."
            ) from error


def _evaluate(bindings: list[Binding]) -> ExportJob:
    makers = register()
    references = [binding.value.name for binding in bindings if isinstance(binding.value, GinReference)]
    if any(name.rpartition("/")[2].removeprefix("t5_export.") not in makers for name in references):
        _import_modules(next((b.value for b in bindings if b.name == "export.module_import"), ()))
    gin.clear_config()
    defaults = "export.decoding = @Decoding()\nexport.quality_gate = @QualityGate()"
    gin.parse_config(defaults)
    for binding in bindings:
        _check(binding)
        try:
            if isinstance(binding.value, GinReference):
                gin.parse_config(str(binding))
            else:
                gin.bind_parameter(binding.name, binding.value)
        except ValueError as error:
            raise InputError(
                f"{binding.location}: {str(error).splitlines()[0]}\nChoose from {', '.join(makers)}, "
                "or name the module that defines it with --module_import."
            ) from error
    try:
        chosen = makers["export"]()
        configured = tuple(makers[name]() for name in exporters.REGISTRY)
    except InputError as error:
        raise InputError(str(error).partition("\n  In call to configurable")[0]) from None
    except RecursionError:
        raise InputError("gin references refer to each other without end.\nBreak the cycle.") from None
    finally:
        gin.clear_config()
    # This text is published, and that binding may hold the user's own inputs.
    published = [binding for binding in bindings if binding.argument != "verify_inputs"]
    return ExportJob(chosen, configured, gin_config="".join(f"{binding}\n" for binding in published))
