"""The end of a program: the last shuffle, and a narrow output-size tail where there is one.

Such a tail is `shuffle -> 1x1 (a few channels to many) -> leaky ReLU -> 3x3 (to the output)`, with
perhaps another shuffled tensor added. Its wide tensor is never stored. Exports have the 3x3 layer
reshaped for stock runtimes, as a 1x1 layer of taps and a strided block, so that is undone here.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from srdeploy.backends.native.lowering.tensors import (
    Emitter,
    Shuffle,
    Tensor,
    in_blocks,
    links,
    new_step,
    shuffle,
)
from srdeploy.backends.native.program import LANES, MAX_TAIL_INPUTS, Kind
from srdeploy.graph.ops import HOMOGENEOUS, Conv, attribute, made_by, operands
from srdeploy.graph.rewrites import activations
from srdeploy.spec import Array


@dataclass(frozen=True)
class Shuffled:
    """A value, and the DepthToSpace node that says how it is enlarged."""

    value: ir.Value
    node: ir.Node

    def of(self, x: Tensor) -> Tensor:
        """Enlarge the value's tensor."""
        return shuffle(x, attribute(self.node, "blocksize"), attribute(self.node, "mode", "DCR"))


@dataclass(frozen=True)
class Tail:
    features: Shuffled
    expand: Conv
    slopes: Array
    weight: Array
    """(output, hidden, 3, 3)."""
    bias: Array
    side: Shuffled | None


def find_tail(output: ir.Value) -> Tail | None:
    last = output.producer()
    if last is None:
        return None
    options: list[tuple[ir.Value, ir.Node | None, Shuffled | None]]
    if last.op_type == "DepthToSpace" and (add := made_by(operands(last)[0], "Add")):
        a, b = operands(add)
        options = [(a, last, Shuffled(b, last)), (b, last, Shuffled(a, last))]
    elif last.op_type == "Add":
        a, b = operands(last)
        sides = [(one, made_by(other, "DepthToSpace")) for one, other in ((a, b), (b, a))]
        options = [(*_unshuffled(one), Shuffled(operands(n)[0], n)) for one, n in sides if n]
    else:
        options = [(*_unshuffled(output), None)]
    return next(filter(None, (_match(*option) for option in options)), None)


def _unshuffled(value: ir.Value) -> tuple[ir.Value, ir.Node | None]:
    node = value.producer()
    return (operands(node)[0], node) if node and node.op_type == "DepthToSpace" else (value, None)


def _match(value: ir.Value, spread: ir.Node | None, side: Shuffled | None) -> Tail | None:
    last, block = Conv.read(value.producer()), attribute(spread, "blocksize") if spread else 1
    if last is None or (spread and attribute(spread, "mode", "DCR") != "DCR"):
        return None
    shape = last.weight.shape[2:], last.strides, last.pads, last.dilations, last.group
    if shape != ((block + 2,) * 2, (block,) * 2, (1,) * 4, (1, 1), 1):
        return None
    phases = last.weight.reshape(block, block, -1, *last.weight.shape[1:])
    weight, bias, source = phases[0, 0, ..., :3, :3], last.bias[: phases.shape[2]], last.input
    for y, x in np.ndindex(block, block):
        placed = np.pad(weight, ((0, 0), (0, 0), (y, block - 1 - y), (x, block - 1 - x)))
        if (
            not np.array_equal(phases[y, x], placed)
            or (last.bias.reshape(-1, len(bias)) != bias).any()
        ):
            return None
    taps = Conv.read_plain(made_by(source, "Conv"))
    if taps and not taps.radius and not taps.bias.any():
        weight, source = np.einsum("otyx,th->ohyx", weight, taps.weight[:, :, 0, 0]), taps.input
    if (activation := made_by(source, *HOMOGENEOUS)) is None:
        return None
    slopes = activations.slopes(activation)
    expand = Conv.read_plain(made_by(operands(activation)[0], "Conv"))
    if (
        slopes is None
        or expand is None
        or expand.radius
        or expand.weight.shape[1] > MAX_TAIL_INPUTS
    ):
        return None
    if (node := made_by(expand.input, "DepthToSpace")) is None or attribute(
        node, "blocksize"
    ) % block:
        return None
    return Tail(Shuffled(operands(node)[0], node), expand, slopes, weight, bias, side)


def _packed(emit: Emitter, x: Tensor) -> tuple[Array, int]:
    """Give the sources and the shuffle with which TAPS or OUTPUT reads `x`."""
    if isinstance(x, Shuffle) and x.lanes is None:
        planes, factor = emit.planes(x.source, in_blocks(x.phases.ravel())), len(x.phases[0])
    else:
        planes, factor = emit.planes(x, in_blocks(np.arange(x.channels))), 1
    return links(planes * LANES, 0, 0), factor


def emit_output(emit: Emitter, x: Tensor, scale: int) -> None:
    if isinstance(x, Shuffle) and scale % len(x.phases[0]):
        emit.lanes(x)
    sources, factor = _packed(emit, x)
    step = new_step(Kind.OUTPUT, x.area, in_blocks(np.arange(x.channels)))
    emit.add(replace(step, name="output", sources=sources, shuffle=factor, mode=("side",)))


def emit_tail(emit: Emitter, tail: Tail, features: Tensor, side: Tensor | None) -> None:
    """Add TAPS and OUTPUT. Of leaky(v) = a * |v| + b * v, hidden units keep the first term."""
    widen = np.c_[tail.expand.weight[:, :, 0, 0], tail.expand.bias].astype(np.float64)
    narrow = tail.weight.transpose(1, 0, 2, 3).reshape(len(widen), -1)
    a, b = (1 - tail.slopes[:, None]) / 2, (1 + tail.slopes[:, None]) / 2
    weights = np.block(
        [[widen, a * narrow], [np.zeros((widen.shape[1],) * 2), widen.T @ (b * narrow)]]
    )
    sources, factor = _packed(emit, features)
    grid = features.area[0], features.area[1].then(1, LANES - 1, LANES)
    step = new_step(Kind.TAPS, grid, np.zeros((narrow.shape[1], LANES), int))
    name = str(tail.expand.node.name)
    step = replace(step, name=name, sources=sources, shuffle=factor, weights=weights.astype("f"))
    planes = emit.add(step)

    dy, dx = np.tile(np.indices((3, 3)).reshape(2, -1) - 1, len(tail.bias))
    sources, factor = np.c_[planes, dx, dy, 0 * dx].astype(np.int32), 1
    if side is not None:
        packed, factor = _packed(emit, side)
        sources = np.r_[packed, sources]
    step = new_step(Kind.OUTPUT, features.area, in_blocks(np.arange(len(tail.bias))), tail.bias)
    mode = ("taps",) if side is None else ("side", "taps")
    emit.add(replace(step, name="output", sources=sources, shuffle=factor, mode=mode))
