"""Finds out, by trying, whether this CPU's fast int8 kernel overflows. Those without VNNI do."""

import functools

import numpy as np

from . import denormals

# An ONNX model of one op: c = MatMulInteger(uint8[2, 64] a, int8[64, 16] b).
_PROBE = bytes.fromhex(
    "08083a5e0a1a0a01610a0162120163220d4d61744d756c496e74656765723a001201675a130a0161120e0a0c08021208"
    "0a0208020a0208405a130a0162120e0a0c080312080a0208400a02081062130a0163120e0a0c080612080a0208020a02"
    "081042040a00100d"
)


@functools.cache
def int8_products_saturate() -> bool:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with denormals.making_a_session(options):  # Only a process's first session shows the flushing mode.
        session = onnxruntime.InferenceSession(_PROBE, options, providers=["CPUExecutionProvider"])
    (product,) = session.run(
        None, {"a": np.full((2, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    )
    return bool((product != 64 * 255 * 127).any())
