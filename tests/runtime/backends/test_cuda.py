"""What only the cuda back end has. torch is imported late, since a run on another back end needs none."""

import contextlib
import dataclasses
import importlib.metadata
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from t5_export.runtime import OnnxT5
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.seam import PAGE, BackendError
from t5_export.runtime.description.architecture import Buckets
from t5_export.runtime.description.weights import DamagedWeights
from tests.builders.huggingface import PROMPTS
from tests.conftest import ROOT
from tests.runtime.backends import models
from tests.runtime.backends.calls import Caller, Row, rows_of

NAME = "gated-float32"
KERNELS = ("norms _add_and_norm", "sequence_attention _attend", "step_attention _attend", "choice _choose")
KERNELS += ("step_attention _copy_page",)
on_cuda = pytest.mark.parametrize("kind", ["cuda"])


@pytest.fixture
def devices():
    from tests.runtime.backends import devices

    return devices


@pytest.fixture
def open_on(devices):
    """Opens the back end on a stand-in for the GPU that has those attributes."""
    if not devices.IS_INTERPRETED:
        pytest.skip("only Triton's interpreter takes a stand-in's tensors")

    def open_one(dtype="float32", name=NAME, cache_tokens=None, **attributes):
        with devices.standing_in(type("Changed", (devices.StandIn,), attributes)):
            return open_backend(
                models.export(name), Placement(device="cuda", dtype=dtype, cache_tokens=cache_tokens)
            )

    return open_one


@pytest.mark.parametrize(
    "choices",
    [
        pytest.param(["80:t5:bfloat16", "90:bart:float32"], marks=pytest.mark.in_ci),
        pytest.param([], marks=pytest.mark.thorough),
    ],
    ids=["two", "all"],
)
def test_every_kernel_compiles_for_sm_80_and_sm_90(choices, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.runtime.backends.compile_kernels", *choices]
    compiled = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    assert set(compiled.stdout.splitlines()) == {
        f"sm_{gpu} {kernel}" for gpu in (80, 90) for kernel in KERNELS
    }


@on_cuda
@pytest.mark.parametrize("name", ["marian-float32", "gated-int8"])
def test_bfloat16_is_near_float32(opened, open_own, name):
    source, found = models.checkpoint(name), []
    for caller in (opened(name), open_own(name, dtype="bfloat16")):
        handles = caller.encode(source.inputs[1])
        ((_, scores),) = caller.write([Row(*handles, allowed=(7,))], 3)
        found.append(np.concatenate([caller.force(handles, source.targets[1:2]).log_probs, scores]))
    errors = np.abs(found[0] - found[1])
    assert 1e-4 < errors.mean() < 0.1 and errors.max() < 0.4


def test_every_signature_answers_as_on_the_cpu(devices):
    directory = models.export(NAME).directory
    with devices.a_gpu():
        model = OnnxT5(directory, device="cuda")
    cpu, texts = OnnxT5(directory, threads=1), [PROMPTS[0], PROMPTS[2]]
    assert model.backend == "cuda"
    for options in (
        {},
        {"beam_size": 2, "no_repeat_ngram_size": 2},
        {"temperature": 0.8, "top_k": 5, "seed": 1},
    ):
        assert model.predict(texts, max_decode_length=3, **options) == cpu.predict(
            texts, max_decode_length=3, **options
        )
    np.testing.assert_allclose(model.score(texts, texts), cpu.score(texts, texts), atol=1e-3)
    np.testing.assert_allclose(model.embed(texts), cpu.embed(texts), atol=1e-4)
    assert model.rank(texts[1:], ["yes", "no"])[0] == pytest.approx(
        cpu.rank(texts[1:], ["yes", "no"])[0], abs=1e-4
    )
    model.close()


@on_cuda
def test_beams_share_their_pasts_whole_pages(open_own):
    caller = open_own(NAME, capacity=5 * PAGE)
    (handle,) = caller.encode([5])
    caller.write([Row(handle)], PAGE + 1)
    beams = [Row(handle, 7, PAGE + 1, slot, parent=0, candidates=1) for slot in range(3)]
    assert len({(*ids, *np.round(scores, 4)) for ids, scores in caller.advance(beams)}) == 1


def with_many_masks(row, vocab_size):
    rows = rows_of([row], vocab_size=vocab_size)
    masks = np.concatenate([np.zeros((200_000, rows.edits.masks.shape[1]), np.uint32), rows.edits.masks])
    edits = dataclasses.replace(rows.edits, masks=masks, mask_of=rows.edits.mask_of + 200_000)
    return dataclasses.replace(rows, edits=edits)


@on_cuda
def test_a_call_may_be_larger_than_any_before(open_own):
    caller = open_own(NAME)
    row = Row(*caller.encode([5]), allowed=(9,))
    caller.advance([row])
    assert caller.backend.advance(with_many_masks(row, caller.vocab_size), 1).ids.tolist() == [[9]]


def test_a_captured_step_is_compared_with_the_plain_one_at_load(open_on):
    import torch

    def replaying_other_products(self, work):
        def replay():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.nn.functional, "linear", lambda x, matrix, bias: 1.1 * x @ matrix.T)
                work()

        return replay

    open_on(step_sizes=(1, 2), capture=lambda self, work: lambda: work(), cache_tokens=2 * PAGE)
    for capture in (replaying_other_products, lambda self, work: lambda: None):
        with pytest.raises(BackendError, match="captured step of 2 rows"):
            open_on(step_sizes=(2,), capture=capture)


def test_a_step_that_is_captured_later_is_checked_too_and_harms_no_past(open_on):
    captures = []

    def capture(self, work):
        captures.append(work)
        return (lambda: None) if len(captures) == 2 else lambda: work()

    source = models.checkpoint(NAME)
    caller = Caller(open_on(capture=capture), source.architecture, is_slow=True)
    row = Row(*caller.encode(source.inputs[0]))
    ((ids, _),) = caller.advance([row])
    larger = with_many_masks(row.after(ids).but(allowed=tuple(range(caller.vocab_size))), caller.vocab_size)
    with pytest.raises(BackendError, match="captured step of 1 rows"):
        caller.backend.advance(larger, 1)
    score = caller.backend.advance(larger, 1).scores[0, 0]
    assert score == pytest.approx(source.answers.log_probs[0][1].max(), abs=1e-4)


@pytest.mark.parametrize("name", [NAME, "marian-float32"])
def test_no_product_is_asked_for_in_bfloat16(open_on, name):
    """cuBLAS could then add its partial sums in bfloat16."""
    from torch.utils._python_dispatch import TorchDispatchMode

    found = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), settings=None):
            result = function(*arguments, **settings or {})
            if "mm" in function.__name__:
                found.add(str(result.dtype))
            return result

    caller = Caller(open_on("bfloat16", name), models.checkpoint(name).architecture, is_slow=True)
    with Watching():
        caller.advance([Row(*caller.encode([5]))])
    assert found == {"torch.float32"}


def test_a_steps_attention_may_be_split_among_programs_as_on_a_gpu(open_on):
    source = models.checkpoint(NAME)
    caller = Caller(open_on(attention_tile=8), source.architecture, is_slow=True)
    written = caller.write([Row(handle) for handle in caller.encode(*source.inputs[:2])], 2)
    for (_, scores), expected in zip(written, source.answers.log_probs, strict=False):
        np.testing.assert_allclose(scores, expected[:2].max(axis=1), atol=1e-4)


def test_a_quantized_export_gets_bfloat16_where_the_card_has_it(open_on):
    assert [open_on("auto", name).dtype for name in (NAME, "gated-int8", "gated-int4")] == [
        "float32",
        "bfloat16",
        "bfloat16",
    ]
    assert open_on("float32", "gated-int8").dtype == "float32"
    assert open_on("auto", "gated-int8", has_bfloat16=False).dtype == "float32"
    with pytest.raises(BackendError, match="has no bfloat16"):
        open_on("bfloat16", has_bfloat16=False)


def test_the_caches_fit_a_batch_within_half_of_the_free_memory(open_on):
    import torch

    assert open_on(free=2**40).capacity == 512 * 128
    assert open_on(cache_tokens=100_000, free=0).capacity == 100_000
    token_bytes = 2 * 4 * 8 * 4  # Keys and values, of 4 heads padded to 8, in one layer.
    assert open_on(free=2000 * token_bytes).capacity == 1000 // PAGE * PAGE
    assert open_on("bfloat16", free=2000 * token_bytes).capacity == 2000

    def full(self):
        raise torch.OutOfMemoryError

    for attributes in ({"free_bytes": full}, {"free": 10, "step_sizes": (1,)}):
        with pytest.raises(BackendError, match="too little free memory.*\n.*bfloat16"):
            open_on(**attributes)


def test_float32_is_refused_where_pytorch_would_round_it(open_on):
    import torch

    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(BackendError, match="TF32"):
            open_on()
        open_on("bfloat16")
    finally:
        torch.set_float32_matmul_precision("highest")


@on_cuda
def test_sizes_that_the_weights_do_not_have_never_reach_a_kernel(open_own):
    description = models.export(NAME)
    encoder = description.architecture.encoder
    layers = tuple(dataclasses.replace(layer, buckets=Buckets(max_distance=999)) for layer in encoder.layers)
    architecture = dataclasses.replace(
        description.architecture, encoder=dataclasses.replace(encoder, layers=layers)
    )
    with pytest.raises(DamagedWeights, match="position_bias has the shape"):
        open_own(dataclasses.replace(description, architecture=architecture))


@pytest.mark.parametrize(
    ("release", "is_refused"), [("3.6.0", False), ("3.7.1", True), ("3.10.0+git1", True)]
)
def test_a_triton_that_would_crash_after_tensorflow_is_not_imported(monkeypatch, release, is_refused):
    from t5_export.runtime.backends import cuda

    monkeypatch.setitem(sys.modules, "tensorflow.python.pywrap_dlopen_global_flags", mock.Mock())
    monkeypatch.setattr(importlib.metadata, "version", {"triton": release}.get)
    importlib.reload(cuda)  # It is safe where Triton came first.
    monkeypatch.delitem(sys.modules, "triton")
    with pytest.raises(BackendError, match="tensorflow>=2.22") if is_refused else contextlib.nullcontext():
        importlib.reload(cuda)


def test_without_a_gpu_or_the_extra_the_error_says_which(monkeypatch):
    with pytest.raises(BackendError, match="build for CUDA|no usable GPU cuda:99"):
        open_backend(models.export(NAME), Placement(device="cuda:99"))
    monkeypatch.delitem(sys.modules, "t5_export.runtime.backends.cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendError, match=r"triton cannot be found.*\n.*`cuda` extra"):
        open_backend(models.export(NAME), Placement(device="cuda"))
