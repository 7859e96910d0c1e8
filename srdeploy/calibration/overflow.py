"""Finding the parts of a graph that FP16 cannot hold."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from srdeploy.graph.fp16 import FLOAT
from srdeploy.graph.ops import QDQ, constant, operands
from srdeploy.graph.probe import reader
from srdeploy.progress import track
from srdeploy.spec import Array

LARGEST = 65504 / 4
"""FP16's largest value, less room for pictures that were not measured."""
SMALLEST = 2.0**-12
"""A tensor whose peak is below this is mostly subnormal, and has few significant bits."""
TENSORS_AT_ONCE = 256


def unfit_for_fp16(model: ir.Model, batches: Sequence[Array]) -> dict[str, str]:
    """The nodes that must stay in FP32, by name, with the reason."""
    computed = [v for node in model.graph for v in node.outputs if v.dtype == FLOAT and v.uses()]
    names = [str(value.name) for value in (*computed, *model.graph.outputs)]
    peaks = dict.fromkeys(names, 0.0)
    for start in range(0, len(names), TENSORS_AT_ONCE):
        part = names[start : start + TENSORS_AT_ONCE]
        read = reader(model, part)
        for batch in track(batches, "Measuring ranges"):
            for name, tensor in zip(part, read(batch), strict=True):
                peaks[name] = max(peaks[name], float(np.abs(tensor).max(initial=0)))

    reasons = {}
    for node in model.graph:
        for index, value in enumerate((*operands(node), *node.outputs)):
            array, peak = constant(value), peaks.get(str(value.name), 0.0)
            if array is not None and value.dtype == FLOAT and node.op_type != "Clip":
                peak = float(np.abs(array).max(initial=0))
            # Biases may be tiny. So may scales, which calibration has made exact in FP16.
            exempt = array is not None and (index == 2 or (node.op_type in QDQ and peak > 1e-6))
            if peak > LARGEST:
                reasons[str(node.name)] = f"values reach {peak:.2g}, which would overflow FP16"
            elif 0 < peak < SMALLEST and not exempt:
                reasons.setdefault(
                    str(node.name), f"values stay below {peak:.2g}, and would vanish in FP16"
                )
    return reasons
