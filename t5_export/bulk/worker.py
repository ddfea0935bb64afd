"""What runs on a cluster's workers, each of which loads the export once."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import filelock

from t5_export.artifacts import loading
from t5_export.artifacts.references import Reference
from t5_export.errors import InputError
from t5_export.runtime.api.model import Model
from t5_export.system import files, packages

VERSION = packages.own_version()
INSTALL = "Install the same t5-export on every worker as where this command runs."

_PAUSES_AT = 0.8  # Of its memory limit, by Dask's default.
MORE_MEMORY = "Start it with a larger --memory-limit: 1.0 is all of its machine's memory."

_claiming = threading.Lock()


def check(export: Reference, dask_worker: Any) -> None:
    export.check()
    limit, size = dask_worker.memory_manager.memory_limit, files.tree_size(export.version)
    if limit and size > _PAUSES_AT * limit:
        raise InputError(
            f"its memory limit is {files.format_size(limit)}, too little for an export of "
            f"{files.format_size(size)}.\n{MORE_MEMORY}"
        )


def is_paused(dask_worker: Any) -> bool:
    return dask_worker.status.name == "paused"


def run(version: str, export: Reference, ask: Callable[[Model], Any]) -> Any:
    """Asks this worker's model. `version` is the sender's."""
    if version != VERSION:  # It joined after the workers were checked.
        raise InputError(f"a worker has t5-export {VERSION}, and not {version}.\n{INSTALL}")
    with _claiming:
        claimed = export.placement.device == "cuda" and _own_gpu()
    if claimed:
        placement = dataclasses.replace(export.placement, device=f"cuda:{claimed[0]}")
        export = dataclasses.replace(export, placement=placement)
    return ask(loading.models.get(export))


def claim_gpu(names: Sequence[str], directory: str) -> tuple[int, filelock.BaseFileLock]:
    """The place in `names` of the first GPU that no other worker has, and the lock that keeps it."""
    for index, name in enumerate(names):
        path = os.path.join(directory, f"t5-export-{os.getuid()}-gpu-{name.replace('/', '-')}.lock")
        lock = filelock.FileLock(path, mode=0o600, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return index, lock
    raise InputError(
        f"a worker found all {len(names)} GPUs of its machine taken by other workers.\n"
        "Start one worker for each GPU, as in `dask worker --nworkers=GPUS`."
    )


@functools.cache
def _own_gpu() -> tuple[int, filelock.BaseFileLock] | None:
    """None where there is no GPU or no torch, of which the back end says more."""
    try:
        import torch
    except ImportError:
        return None
    if not (count := torch.cuda.device_count()):
        return None
    # Workers may see the GPUs in different orders, so a lock is named as the machine names its GPU.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    return claim_gpu(names, tempfile.gettempdir())
