"""FP16 as a step on the graph, which leaves input and output as they are."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from srdeploy.graph.ops import BINARY, QDQ, UNARY, Builder, attribute, constant, tidy

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
SAFE_OPS = (UNARY | BINARY | QDQ) - {"Cast", "Div", "Exp", "Pow", "Reciprocal", "Sqrt"} | {
    *("AveragePool", "Concat", "Conv", "ConvTranspose", "DepthToSpace", "Gather", "Gemm"),
    *("MatMul", "MaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split"),
    *("Tile", "Transpose"),
}
"""Reductions, divisions and unknown operators stay in FP32: their insides can overflow."""


def to_fp16(model: ir.Model, keep: Collection[str] = ()) -> ir.Model:
    """A copy in FP16, except for the nodes named in `keep`."""
    model = model.clone()
    graph = model.graph
    halved: set[ir.Value] = set()
    converted: dict[ir.Value, ir.Value] = {}

    def convert(value: ir.Value, build: Builder) -> ir.Value:
        if value not in converted:
            array, to = constant(value), FLOAT if value in halved else HALF
            converted[value] = (
                build.op("Cast", value, to=to)
                if array is None
                else build.constant(array.astype(np.float16))
            )
        return converted[value]

    for node in list(graph):
        half = node.op_type in SAFE_OPS and not node.domain and node.name not in keep
        half &= all(value is None or value.dtype is not None for value in node.inputs)
        for index, value in enumerate(node.inputs):
            if value is None or (node.op_type == "Resize" and index) or node.op_type == "Shape":
                continue
            if (value.dtype == FLOAT and half) or (value in halved and not half):
                node.replace_input_with(index, convert(value, Builder(node)))
        for value in node.outputs:
            if half and value.dtype == FLOAT:
                # A clone shares its types with the original, so they are replaced, not changed.
                value.type = ir.TensorType(HALF)
                halved.add(value)
    if (result := graph.outputs[0]) in halved:
        name, result.name = result.name, f"{result.name}/fp16"
        graph.outputs[0] = output = Builder(graph, "output").op("Cast", result, to=FLOAT)
        output.name, output.dtype, output.shape = name, FLOAT, result.shape
    return tidy(model)


def to_fp32(model: ir.Model) -> list[ir.Value]:
    """Widen every FP16 tensor in place, and list the computed ones."""
    graph = model.graph
    for value in (*graph.inputs, *graph.initializers.values()):
        if value.dtype == HALF:
            if (array := constant(value)) is not None:
                value.const_value = ir.tensor(array.astype(np.float32), name=value.name)
            value.type = ir.TensorType(FLOAT)
    for node in graph:
        if node.op_type == "Cast" and attribute(node, "to") == HALF:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
    widened = [value for node in graph for value in node.outputs if value.dtype == HALF]
    for value in widened:
        value.type = ir.TensorType(FLOAT)
    return widened


def simulate_fp16(model: ir.Model) -> ir.Model:
    """An FP32 copy that rounds wherever `model` stores FP16.

    CPU runtimes widen FP16 graphs to FP32, which hides the rounding and overflow of a GPU.
    """
    model = model.clone()
    for value in to_fp32(model):
        node = value.producer()
        # A dequantised tensor is never stored: the convolution that reads it takes the integers.
        if node is not None and node.op_type != "DequantizeLinear":
            uses, build = list(value.uses()), Builder(model.graph, node.name)
            rounded = build.op("Cast", build.op("Cast", value, to=HALF), to=FLOAT)
            for user, index in uses:
                user.replace_input_with(index, rounded)
    return tidy(model)
