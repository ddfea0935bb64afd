"""A small builder of ONNX graphs whose weights lie in one shared file."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from t5_export.runtime.versions import WEIGHTS_FILE

# Pinned, because the onnx package writes a newer IR than older runtimes read.
_IR_VERSION = 9
_OPSETS = {"": 18, "com.microsoft": 1}
_ALIGNMENT = 4096  # Lets ONNX Runtime map a tensor where it lies.

Place = tuple[int, str, tuple[int, ...]]  # A tensor's offset in the weight file, its type and its shape.
Dimensions = Sequence[int | str | None]


class WeightFile:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.tensors: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.input_widths: dict[str, int] = {}  # Of the matrices, which packing can hide.

    def add(self, name: str, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values)
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        tensor = onnx.TensorProto(
            name=name,
            dims=values.shape,
            data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in (
            ("location", WEIGHTS_FILE),
            ("offset", self._stream.tell()),
            ("length", values.nbytes),
        ):
            tensor.external_data.add(key=key, value=str(value))
        self.places[name] = (self._stream.tell(), values.dtype.name, values.shape)
        self._stream.write(values.data)
        self.tensors[name] = tensor


class Graph:
    """Values are names. Any other argument of an op becomes a constant, by default int64 or float32."""

    def __init__(self, name: str, weights: WeightFile) -> None:
        self._name = name
        self._weights = weights
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._initializers: dict[str, Any] = {}
        self._renamed: dict[str, str] = {}
        self._numbers = itertools.count()

    def has_weight(self, name: str) -> bool:
        return name in self._weights.tensors

    def weight_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._weights.tensors[name].dims)

    def input_width(self, matrix: str) -> int:
        return self._weights.input_widths[matrix]

    def weight(self, name: str) -> str:
        self._initializers[name] = self._weights.tensors[name]
        return name

    def input(self, name: str, dtype: type, shape: Dimensions) -> str:
        self._inputs.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: type, shape: Dimensions) -> None:
        self._renamed[value] = name
        self._outputs.append(_value_info(name, dtype, shape))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """An op with `count` outputs. `kind` may lead with its domain."""
        domain, _, kind = kind.rpartition(".")
        name = f"{kind}_{next(self._numbers)}"
        outputs = [f"{name}:{index}" for index in range(count)]
        values = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, values, outputs, name, domain=domain, **attributes))
        return outputs

    def stacked(self, count: str, body: Callable[[str], str]) -> str:
        """`body`'s float matrices for the numbers below `count`, along a new first axis."""
        number, goes_on = f"number_{next(self._numbers)}", f"goes_on_{next(self._numbers)}"
        outer, self._nodes = self._nodes, []
        result, still_goes_on = body(number), self.op("Identity", goes_on)
        inner, self._nodes = self._nodes, outer
        inputs = [_value_info(number, np.int64, []), _value_info(goes_on, bool, [])]
        outputs = [_value_info(still_goes_on, bool, []), _value_info(result, np.float32, [None, None])]
        return self.op(
            "Loop",
            count,
            np.bool_(True),
            body=helper.make_graph(_used(inner, outputs), number, inputs, outputs),
        )

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        if not hasattr(value, "dtype") and array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"{array.dtype}:{array.tolist()}"
        self._initializers[name] = numpy_helper.from_array(array, name)
        return name

    def save(self, path: str) -> None:
        for node in self._nodes:
            node.input[:] = [self._renamed.get(value, value) for value in node.input]
            node.output[:] = [self._renamed.get(value, value) for value in node.output]
        nodes = _used(self._nodes, self._outputs)
        needed = {value for node in nodes for value in _inputs_of(node)}
        initializers = [tensor for name, tensor in self._initializers.items() if name in needed]
        graph = helper.make_graph(nodes, self._name, self._inputs, self._outputs, initializers)
        domains = sorted({node.domain for node in nodes})
        opsets = [helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="t5_export"
        )
        with open(path, "wb") as stream:
            stream.write(model.SerializeToString())
        onnx.checker.check_model(path)


def _inputs_of(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs_of(inner)


def _used(nodes: list[Any], outputs: list[Any]) -> list[Any]:
    """Leaves out what this model turned out not to need."""
    kept, needed = [], {output.name for output in outputs}
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(_inputs_of(node))
    return kept[::-1]


def _value_info(name: str, dtype: type, shape: Dimensions) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
