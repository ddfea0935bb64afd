"""Every node of a float32 export has a kernel in ONNX Runtime's CUDA provider."""

from pathlib import Path

import onnx
import pytest

from tests.exporters.onnx.conftest import BUILDERS
from tests.runtime.backends import models as conformance

# Read for opset 18 from "Operators implemented by CUDAExecutionProvider" in docs/OperatorKernels.md of
# microsoft/onnxruntime, at commit 008eeb96a1e2e8d5c23519a81a837f52b54d384b. Each op has the table's range of
# versions, and for each of its type parameters those of our four types that the table lists.
OPSET = 18
FLOAT, INT64, BOOL = {"float"}, {"int64"}, {"bool"}
INTEGERS = {"int32", "int64"}
NUMBERS = FLOAT | INTEGERS
ALL = NUMBERS | BOOL
CUDA_KERNELS = {
    "Add": ("14+", {"T": NUMBERS}),
    "Cast": ("[13, 18]", {"T1": ALL, "T2": ALL}),
    "Clip": ("13+", {"T": FLOAT | INT64}),
    "Concat": ("13+", {"T": ALL}),
    "CumSum": ("14+", {"T": NUMBERS, "T2": INTEGERS}),
    "Div": ("14+", {"T": NUMBERS}),
    "Equal": ("13+", {"T": ALL, "T1": BOOL}),
    "Erf": ("13+", {"T": FLOAT}),
    "Expand": ("13+", {"T": ALL}),
    "Gather": ("13+", {"T": ALL, "Tind": INTEGERS}),
    "Gemm": ("13+", {"T": FLOAT}),
    "LayerNormalization": ("17+", {"T": FLOAT}),
    "MatMul": ("13+", {"T": FLOAT}),
    "Mod": ("13+", {"T": NUMBERS}),
    "Mul": ("14+", {"T": NUMBERS}),
    "NonZero": ("13+", {"T": ALL}),
    "Pow": ("15+", {"T": NUMBERS, "T1": NUMBERS}),
    "Range": ("11+", {"T": NUMBERS}),
    "ReduceMean": ("18+", {"T": {"float", "int32"}}),
    "Relu": ("14+", {"T": FLOAT}),
    "Reshape": ("[14, 18]", {"T": ALL}),
    "Shape": ("[15, 18]", {"T": ALL, "T1": INT64}),
    "Sigmoid": ("13+", {"T": FLOAT}),
    "Slice": ("13+", {"T": ALL, "Tind": INTEGERS}),
    "Softmax": ("13+", {"T": FLOAT}),
    "Split": ("18+", {"T": ALL}),
    "Sqrt": ("13+", {"T": FLOAT}),
    "Sub": ("14+", {"T": NUMBERS}),
    "Tanh": ("13+", {"T": FLOAT}),
    "Transpose": ("13+", {"T": ALL}),
    "Unsqueeze": ("13+", {"T": ALL}),
    "Where": ("16+", {"B": BOOL, "T": NUMBERS}),
}


def models_in(directory):
    return [onnx.load(path, load_external_data=False) for path in sorted(Path(directory).glob("*.onnx"))]


def without_a_kernel(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.domain or node.op_type not in CUDA_KERNELS:
            yield node.op_type
            continue
        schema, (versions, supported) = onnx.defs.get_schema(node.op_type, OPSET), CUDA_KERNELS[node.op_type]
        # A kernel serves the version of an op at which its range begins.
        assert int(versions.strip("[]+").split(",")[0]) == schema.since_version, node.op_type
        for values, parameters in ((node.input, schema.inputs), (node.output, schema.outputs)):
            for index, value in enumerate(values):
                parameter = parameters[min(index, len(parameters) - 1)].type_str  # The last may repeat.
                found = onnx.TensorProto.DataType.Name(types.get(value, onnx.TensorProto.UNDEFINED)).lower()
                if parameter != f"tensor({found})" and found not in supported.get(parameter, ()):
                    yield f"{node.op_type} of {found}"


@pytest.fixture(scope="module")
def graphs(portable_of):
    found = {family: models_in(portable_of(family).path) for family in BUILDERS}
    return found | {"m2m": models_in(conformance.export("m2m-float32").directory)}


@pytest.mark.parametrize("family", [*BUILDERS, "m2m"])
def test_every_node_and_type_has_a_cuda_kernel(graphs, family):
    models = graphs[family]
    assert len(models) == 2
    for model in models:
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", OPSET)]
        assert list(without_a_kernel(model)) == []


def test_the_list_holds_only_kernels_that_we_rely_on(graphs):
    models = [model for pair in graphs.values() for model in pair]
    assert {node.op_type for model in models for node in model.graph.node} == set(CUDA_KERNELS)


def test_the_check_finds_a_fused_op_and_a_type_that_cuda_lacks():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
        lacking (int32[2] ids, float[2] x) => (int32[2] clipped, float[2] y) {
            clipped = Clip(ids)
            y = com.microsoft.FastGelu(x)
        }
    """)
    assert set(without_a_kernel(model)) == {"Clip of int32", "FastGelu"}
