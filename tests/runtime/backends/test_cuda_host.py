"""What the cuda back end does on the host: its record of pages, and its use of a made-up `torch.cuda`."""

import contextlib
import gc
import itertools
import weakref
from unittest import mock

import numpy as np
import pytest

from t5_export.runtime.backends.seam import PAGE, BackendError, CacheFull
from tests.runtime.backends.calls import Row, ints, rows_of


def test_pages_keep_every_past_through_random_forks_and_none_is_lost():
    from t5_export.runtime.backends.cuda.pages import Pages

    random, pages, cache = np.random.default_rng(0), Pages(14), np.zeros((14, PAGE), int)
    handles, numbers = pages.add_inputs(ints([3, PAGE + 1])), itertools.count(1)
    pasts = {(handle, slot): [] for handle in handles for slot in range(4)}
    refusals = copies = 0
    for _ in range(600):
        rows = []
        for handle, slot in [key for key in pasts if random.random() < 0.6] or list(pasts):
            held = len(pasts[handle, parent := random.integers(4)])
            rows.append(
                Row(handle, 0, held if random.random() < 0.8 else random.integers(held + 1), slot, parent)
            )
        call = rows_of(rows)
        try:
            plan = pages.plan(call, int(random.integers(1, 20)))
        except CacheFull:
            refusals += 1
            continue
        lines, before = pages.commit(call, plan), dict(pasts)
        assert not set(plan.copies[:, 0]) & set(plan.copies[:, 1])
        cache[plan.copies[:, 1]], copies = cache[plan.copies[:, 0]], copies + len(plan.copies)
        for row, own in zip(rows, plan.pasts, strict=True):
            new = list(itertools.islice(numbers, random.integers(1, plan.steps + 1)))
            places = row.length + np.arange(len(new))
            cache[own[places // PAGE], places % PAGE] = new
            pasts[row.handle, row.slot] = before[row.handle, row.parent][: row.length] + new
        pages.cut(lines, ints(len(pasts[row.handle, row.slot]) for row in rows))
        for row, line in zip(rows, lines, strict=True):
            assert cache.flat[pages.places(ints([line]))].tolist() == pasts[row.handle, row.slot]
    assert refusals and copies > 100 and not cache.flat[pages.places(handles)].any()
    pages.release(handles)
    pages.add_inputs(ints([14 * PAGE]))


@pytest.fixture
def cuda(monkeypatch):
    """An A100 under a build for CUDA 13."""
    import torch

    from t5_export.runtime.backends.cuda import gpu

    cuda = mock.Mock(spec=torch.cuda)
    cuda.device_count.return_value, cuda.get_device_capability.return_value = 1, (8, 0)
    cuda.get_arch_list.return_value = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    cuda.Stream.side_effect = itertools.cycle([mock.Mock() for _ in range(32)])
    cuda.graph = lambda *_, **__: contextlib.nullcontext()
    monkeypatch.setattr(
        gpu, "torch", mock.Mock(cuda=cuda, version=mock.Mock(cuda="13.0"), __version__="2.13")
    )
    monkeypatch.setattr(gpu, "_open", weakref.WeakSet())
    cuda.open = lambda: gpu.Gpu("cuda")
    return cuda


def test_an_old_card_or_driver_is_told_the_least_one(cuda):
    cuda.get_device_capability.return_value = (7, 5)
    assert not cuda.open().has_bfloat16
    cuda.get_device_capability.return_value = (7, 0)
    with pytest.raises(BackendError, match=r"capability 7.0, .* least is 7.5.\ntorch 2.10 .*V100"):
        cuda.open()
    cuda.get_arch_list.return_value, cuda.get_device_capability.return_value = ["sm_50", "sm_90"], (6, 1)
    with pytest.raises(BackendError, match=r"least is 7\.0"):
        cuda.open()
    cuda.is_available.return_value = False
    with pytest.raises(BackendError, match=r"needs driver 580 or later.\n.*torch 2.10 .*driver 525"):
        cuda.open()


def test_no_graph_is_destroyed_before_the_model_closes_even_if_its_capture_failed(cuda):
    alive = weakref.WeakSet()

    class Graph:
        def __init__(self):
            alive.add(self)

        def replay(self):
            pass

    def failing_once_captured():
        if len(alive) == 3:
            raise MemoryError

    cuda.CUDAGraph, gpu = Graph, cuda.open()
    for _ in range(3):
        with contextlib.suppress(MemoryError):
            gpu.capture(failing_once_captured)
    assert len(alive) == 3
    gpu.close()
    assert not alive


def test_no_garbage_is_collected_during_a_capture(cuda):
    collects = []

    def work():
        collects.append(gc.isenabled())
        if len(collects) == 2:
            raise MemoryError

    with pytest.raises(MemoryError):
        cuda.open().capture(work)
    assert collects == [True, False] and gc.isenabled()


def test_a_model_that_is_reloaded_never_gets_another_ones_stream(cuda):
    kept = cuda.open()
    for _ in range(40):
        cuda.open().close()
    kept._stream.synchronize.assert_not_called()
