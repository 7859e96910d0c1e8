"""How far a graph looks: the halo and the tile alignment that make tiling exact."""

import math
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from srdeploy.graph.ops import (
    BINARY,
    QDQ,
    UNARY,
    attribute,
    constant,
    nearest_factor,
    operand,
    operands,
    resize_factor,
)

ELEMENTWISE = UNARY | BINARY | QDQ | {"BatchNormalization", "Where", "Greater", "Less", "Sum"}
ALONG_AN_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "Gather": 0}
REDUCTIONS = {"ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2", "ReduceSumSquare"}


@dataclass(frozen=True)
class _Reach:
    """Along one axis, output i reads inputs (i * down + first) // up to (i * down + last) // up."""

    first: int = 0
    last: int = 0
    down: int = 1
    up: int = 1


def halo_and_alignment(model: ir.Model) -> tuple[int, int] | None:
    """In input pixels, for a graph on NCHW planes.

    None if an operator sees the whole picture, depends on its size, or is unknown here.
    """
    per_axis = [_along(model.graph, axis) for axis in (0, 1)]
    if per_axis[0] is None or per_axis[1] is None:
        return None
    return max(per_axis[0][0], per_axis[1][0]), math.lcm(per_axis[0][1], per_axis[1][1])


def _along(graph: ir.Graph, axis: int) -> tuple[int, int] | None:
    scales = {graph.inputs[0]: Fraction(1)}
    reaches = {}
    for node in graph:
        sources = {scales[value] for value in operands(node) if value in scales}
        if not sources:
            continue
        reach = _reach(node, axis)
        if reach is None or len(sources) > 1:
            return None
        reaches[node] = reach
        scales |= dict.fromkeys(node.outputs, sources.pop() * reach.up / reach.down)
    alignment = math.lcm(*(scale.denominator for scale in scales.values()))

    # Follow one aligned block of the output back to the input pixels that it needs.
    needed = {graph.outputs[0]: (0, int(scales[graph.outputs[0]] * alignment) - 1)}
    for node, reach in reversed(reaches.items()):
        for low, high in [needed[value] for value in node.outputs if value in needed]:
            low = (low * reach.down + reach.first) // reach.up
            high = (high * reach.down + reach.last) // reach.up
            for value in operands(node):
                known = needed.get(value, (low, high))
                needed[value] = min(known[0], low), max(known[1], high)
    low, high = needed[graph.inputs[0]]
    return max(0, -low, high - (alignment - 1)), alignment


def _reach(node: ir.Node, axis: int) -> _Reach | None:
    op = "" if node.domain else node.op_type
    if op in ELEMENTWISE:
        arrays = [array for value in operands(node) if (array := constant(value)) is not None]
        positional = op not in QDQ | {"BatchNormalization"} and any(
            math.prod(array.shape[-2:]) > 1 for array in arrays
        )
        return None if positional else _Reach()
    if op in ALONG_AN_AXIS:
        along_channels = attribute(node, "axis", ALONG_AN_AXIS[op]) in (1, -3)
        return _Reach() if along_channels else None
    if op in REDUCTIONS:
        axes = constant(operand(node, 1))
        return _Reach() if axes is not None and axes.tolist() in ([1], [-3]) else None
    if op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool"):
        return _window(node, axis)
    if op == "DepthToSpace":
        return _Reach(up=attribute(node, "blocksize"))
    if op == "SpaceToDepth":
        return _Reach(last=attribute(node, "blocksize") - 1, down=attribute(node, "blocksize"))
    if op == "Tile":
        repeats = constant(operand(node, 1))
        return _Reach() if repeats is not None and repeats[2 + axis] == 1 else None
    if op == "Pad":
        pads = constant(operand(node, 1))
        if pads is None or len(pads) != 8 or attribute(node, "mode") == "wrap":
            return None
        before, after = int(pads[2 + axis]), int(pads[6 + axis])
        # A reflection looks inwards as far as it pads, which an uneven window may not cover.
        inwards = abs(before - after) if attribute(node, "mode") == "reflect" else 0
        return _Reach(-before - inwards, -before + inwards)
    if op == "Slice":
        return _slice(node, axis)
    return _resize(node) if op == "Resize" else None


def _window(node: ir.Node, axis: int) -> _Reach | None:
    kernel = attribute(node, "kernel_shape") or tuple(operands(node)[1].shape or ())[2:]
    if len(kernel) != 2 or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    span = (kernel[axis] - 1) * attribute(node, "dilations", (1, 1))[axis]
    pad, stride = attribute(node, "pads", (0,) * 4)[axis], attribute(node, "strides", (1, 1))[axis]
    if node.op_type == "ConvTranspose":
        return _Reach(min(pad, pad - span + stride - 1), pad, up=stride)
    return _Reach(-pad, span - pad, down=stride)


def _slice(node: ir.Node, axis: int) -> _Reach | None:
    starts, ends, axes, steps = (constant(operand(node, i)) for i in range(1, 5))
    if starts is None or ends is None or axes is None:
        return None
    if operand(node, 4) is not None and (steps is None or (steps != 1).any()):
        return None
    for start, end, sliced in zip(starts, ends, axes, strict=True):
        if sliced % 4 == 2 + axis:
            trims_edges = start >= 0 and (end < 0 or end >= 2**31 - 1)
            return _Reach(int(start), int(start)) if trims_edges else None
    return _Reach()


def _resize(node: ir.Node) -> _Reach | None:
    factor = resize_factor(node)
    if not factor or attribute(node, "coordinate_transformation_mode") == "align_corners":
        return None
    radius = 0 if nearest_factor(node) else 2 if attribute(node, "mode") == "cubic" else 1
    return _Reach(-radius * factor, radius * factor, up=factor)
