"""The cores and the memory that a process may use, on file trees laid out as Linux does."""

import os

import psutil
import pytest

from t5_export.runtime import machine

GB = 2**30
NO_LIMIT = 9223372036854771712  # As version 1 writes it.
MOUNTS = {
    2: "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    1: """\
33 25 0:28 {root} {top}/cpuset rw shared:7 - cgroup cgroup rw,cpuset
34 25 0:29 {root} {top}/cpu,cpuacct rw shared:8 - cgroup cgroup rw,cpu,cpuacct
35 25 0:30 {root} {top}/memory rw - cgroup cgroup rw,memory
36 25 0:31 / {top}/unified rw - cgroup2 cgroup2 rw
""",
}
GROUPS = {2: "0::{own}\n", 1: "5:cpuset:/\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/\n"}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """A machine of 8 cores and 64 GB, of which 40 are available. Returns its /proc."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64 * GB // 4096, "SC_PAGE_SIZE": 4096}.get)

    def lay_out(version, own, files, root="/"):
        texts = {f"c group/{name}": f"{text}\n" for name, text in files.items()} | {
            "proc/self/cgroup": GROUPS[version].format(own=own),
            "proc/self/mountinfo": MOUNTS[version].format(root=root, top=f"{tmp_path}/c\\040group"),
            "proc/meminfo": f"MemTotal:       {64 * 2**20} kB\nMemAvailable:   {40 * 2**20} kB\n",
        }
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return str(tmp_path / "proc")

    return lay_out


def quota(group, microseconds):
    files = {"cpu.cfs_quota_us": microseconds, "cpu.cfs_period_us": 100000}
    return {f"cpu,cpuacct/{group}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("version", "own", "root", "files", "cores"),
    [
        (2, "/", "/", {"cpu.max": "max 100000"}, 8),
        (2, "/", "/", {"cpu.max": "250000 100000"}, 2),
        (2, "/", "/", {"cpu.max": "50000 100000"}, 1),
        (2, "/a.slice/t5.service", "/", {"a.slice/t5.service/cpu.max": "300000 100000"}, 3),
        (2, "/a/b:c", "/", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "400000 100000"}, 2),
        (2, "/a", "/", {"other/cpu.max": "100000 100000"}, 8),
        (2, "/../elsewhere", "/", {"cpu.max": "300000 100000"}, 3),
        (1, "/", "/", quota(".", -1), 8),
        (1, "/slurm/job_7/step_0", "/", quota("slurm/job_7", 300000) | quota("slurm/job_7/step_0", -1), 3),
        (1, "/docker/f00", "/docker/f00", quota(".", 400000), 4),
        (1, "/docker/f00/inner", "/docker/f00", quota(".", 400000) | quota("inner", 200000), 2),
    ],
)
def test_the_tightest_cpu_quota_above_the_process_holds(linux, version, own, root, files, cores):
    assert machine.usable_cores(linux(version, own, files, root)) == cores


@pytest.mark.parametrize(
    ("version", "files", "usable", "available"),
    [
        (2, {"job/step/memory.max": "max", "job/step/memory.current": GB}, 64, 40),
        (2, {"job/step/memory.max": 8 * GB, "job/step/memory.high": 6 * GB}, 6, 6),
        (2, {"job/step/memory.max": 4 * GB, "job/memory.max": 8 * GB, "job/memory.current": 7 * GB}, 4, 1),
        (
            2,
            {
                "job/memory.max": 8 * GB,
                "job/memory.current": 8 * GB,
                "job/memory.stat": f"anon {3 * GB}\ninactive_file {4 * GB}\nactive_file {GB}",
            },
            8,
            5,
        ),
        (2, {"job/memory.high": GB, "job/memory.current": 2 * GB}, 1, 0),
        (1, {"memory/job/step/memory.limit_in_bytes": NO_LIMIT}, 64, 40),
        (1, {"memory/memory.stat": f"hierarchical_memory_limit {2 * GB}"}, 2, 2),
        (
            1,
            {
                "memory/job/memory.limit_in_bytes": 8 * GB,
                "memory/job/memory.usage_in_bytes": 6 * GB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
            },
            8,
            3,
        ),
    ],
)
def test_every_levels_memory_limit_holds_less_what_is_used_there(linux, version, files, usable, available):
    proc = linux(version, "/job/step", files)
    assert (machine.usable_memory(proc), machine.available_memory(proc)) == (usable * GB, available * GB)


def test_without_proc_the_machine_is_the_limit(linux, tmp_path):
    proc = str(tmp_path)
    assert (machine.usable_cores(proc), machine.available_memory(proc)) == (8, 64 * GB)


def test_this_machines_own_files_are_understood():
    assert 0 < machine.available_memory() < machine.usable_memory() <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("available", "weights", "workspaces", "budget"),
    [(60, 2, 1, 16), (64, 50, 4, 5), (10, 2, 4, 3), (0, 2, 1, 1)],
)
def test_the_caches_get_a_part_of_what_is_left(monkeypatch, available, weights, workspaces, budget):
    monkeypatch.setattr(machine, "usable_memory", lambda: 64)
    monkeypatch.setattr(machine, "available_memory", lambda: available)
    assert machine.cache_budget(weights, workspaces) == budget
