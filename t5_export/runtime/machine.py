"""The cores and the memory that this process may use.

Docker, Kubernetes, systemd and Slurm limit them through cgroups. Those nest, and every level's limit holds.
`proc` is where Linux describes the process. Without it there are no limits but the machine's.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(proc: str = "/proc") -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu", proc):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            # Rounded down: threads that spin past the quota get the whole group throttled.
            cores = min(cores, quota[0] // quota[1])
    return max(cores, 1)


def usable_memory(proc: str = "/proc") -> float:
    """The most bytes that this process could have, if nothing else had any."""
    limits = [math.inf, *map(_memory_limit, _cgroups("memory", proc))]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)


def available_memory(proc: str = "/proc") -> float:
    """The bytes that it could take now, besides what it and its neighbours hold."""
    left = [usable_memory(proc), 1024 * _table(Path(proc, "meminfo")).get("MemAvailable", math.inf)]
    for group in _cgroups("memory", proc):
        stat = _table(group / "memory.stat")
        # Cached files count as used, but the system drops them when it needs the room.
        cached = sum(
            stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
        )
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cached
        left.append(_memory_limit(group) - used)
    return max(min(left), 0)


def cache_budget(weights: int, workspaces: int = 0) -> float:
    """Bytes for the caches of a model whose weights are loaded, and whose workspaces are still to be filled.

    Half of what is left stays free for requests, long inputs and the rest of the program. The least budget
    keeps a moment's shortage at load from crippling the model for good.
    """
    usable = usable_memory()
    left = min(available_memory(), usable - weights) - workspaces
    return min(max(left / 2, usable / 64), usable / 4)


def _memory_limit(group: Path) -> float:
    # Past memory.high a process is all but stopped. Version 1 also tells of levels that are out of sight.
    inherited = _table(group / "memory.stat").get("hierarchical_memory_limit", math.inf)
    return min([inherited, *_numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")])


def _cgroups(controller: str, proc: str) -> Iterator[Path]:
    """The directories of this process's cgroup and of those above it, in versions 1 and 2."""
    paths = {}  # By controller. Version 2 has one path for all, under the empty name.
    for line in _text(Path(proc, "self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"
    for root, point, is_unified, options in re.findall(mounts, _text(Path(proc, "self/mountinfo")), re.M):
        if is_unified or controller in options.split(","):
            # A container's mount shows only the part of the tree below `root`.
            own, root = paths.get("" if is_unified else controller, Path("/")), _unescaped(root)
            below = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
            yield from (Path(_unescaped(point), level) for level in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _numbers(group: Path, *files: str) -> list[int]:
    """Leaves out "max" and -1, which stand for no limit."""
    return [int(word) for name in files for word in _text(group / name).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _text(path), re.M)}


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
