"""How much memory and disk there is, asked before work that would run out of it."""

import shutil

import psutil

from t5_export.errors import InputError
from t5_export.runtime import machine
from t5_export.system.files import format_size


def available_memory() -> int:
    # The runtime does without psutil, and so knows the machine's own figure only on Linux.
    return int(min(psutil.virtual_memory().available, machine.available_memory()))


def require(directory: str, disk: int, memory: int) -> None:
    if disk > (free := shutil.disk_usage(directory).free):
        raise InputError(
            f"the export needs {format_size(disk)} of disk, and {format_size(free)} is free there.\n"
            "Free some space, choose another --export_dir, or try --quantize=int8."
        )
    if memory > (free := available_memory()):
        raise InputError(
            f"loading the export to verify it needs {format_size(memory)} of memory, "
            f"and {format_size(free)} is available.\n"
            "Use a larger machine, or try --target=onnx --quantize=int8."
        )
