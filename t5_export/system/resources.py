"""How much memory and disk there is, asked before work that would run out of it."""

import contextlib
import shutil

import psutil

from t5_export.errors import InputError
from t5_export.system.files import format_size


def available_memory() -> int:
    available = psutil.virtual_memory().available
    # In a container the machine's figure is not ours.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as limit:
        available = min(available, int(limit.read()))
    return available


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
