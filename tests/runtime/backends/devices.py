"""What the cuda back end runs on in tests: with TRITON_INTERPRET=0 a real GPU, and otherwise the CPU."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from t5_export.runtime.backends.cuda import backend

IS_INTERPRETED = triton.knobs.runtime.interpret


class StandIn:
    """For `Gpu`. Tensors are the CPU's, everything happens at once, and a graph is the function itself."""

    step_sizes = ()
    attention_tile = 4096  # The interpreter's time goes by programs, whatever their size.
    tokens_at_once, logits_at_once = 100, 2**14
    free, has_bfloat16 = 2**22, True

    def __init__(self, name):
        self.device = torch.device("cpu")

    def in_use(self):
        return np.errstate(all="ignore")

    def upload(self, values):
        return torch.from_numpy(values).clone()

    def download(self, values):
        return values.numpy().copy().copy

    def wide_product(self, x, matrix):
        return x.float() @ matrix.float()

    def capture(self, work):
        return work

    def free_bytes(self):
        return self.free

    def close(self):
        pass


def standing_in(device=StandIn):
    return mock.patch.object(backend, "Gpu", device)


def a_gpu():
    """For opening a back end."""
    return standing_in() if IS_INTERPRETED else contextlib.nullcontext()


def _mend_the_interpreter():
    builder = interpreter.interpreter_builder
    multiply = builder.create_dot

    def widened(x):  # It would multiply bfloat16's bits as integers.
        if x.dtype != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    builder.create_dot = lambda a, b, *others: multiply(widened(a), widened(b), *others)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # It doubles the time.


_mend_the_interpreter()
