"""Whether a runtime's INT8 sums overflow here, as they do on x86 CPUs without VNNI."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from srdeploy.engines import Target
from srdeploy.engines.base import BuildConfig, any_size
from srdeploy.errors import SrdeployError
from srdeploy.spec import Array, Color, Device, ModelSpec, Precision

CHANNELS = 32
GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
probe (float[1,1,8,8] input) => (float[1,1,8,8] output) {
    wide = Conv(input, spread)
    q1 = QuantizeLinear(wide, step, zero)
    x = DequantizeLinear(q1, step, zero)
    w = DequantizeLinear(weights, step, zero)
    sums = Conv(x, w)
    q2 = QuantizeLinear(sums, sum_step, zero)
    y = DequantizeLinear(q2, sum_step, zero)
    output = Conv(y, gather)
}
"""


@cache
def int8_weight_bits(target: Target) -> int:
    """8, or 7 if a layer with the largest inputs and weights comes out wrong."""
    if target.device is not Device.CPU:
        return 8
    model = onnx.parser.parse_model(GRAPH)
    constants: dict[str, Array] = {
        "spread": np.ones((CHANNELS, 1, 1, 1), np.float32),
        "weights": np.full((CHANNELS, CHANNELS, 1, 1), 127, np.int8),
        "gather": np.full((1, CHANNELS, 1, 1), CHANNELS**-2, np.float32),
        "step": np.array(1 / 127, np.float32),
        "sum_step": np.array(CHANNELS / 127, np.float32),
        "zero": np.zeros((), np.int8),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    spec = ModelSpec("probe", 1, Color.LUMA)
    config = BuildConfig(spec, Precision.INT8, any_size(spec), target.device)
    with tempfile.TemporaryDirectory() as folder:
        graph, engine = Path(folder) / "probe.onnx", Path(folder) / "engine"
        onnx.save(model, graph)
        runner = target.module.load(engine, config, target.module.build(graph, engine, config))
        result = runner.run(np.ones((1, 1, 8, 8), np.float32))
        runner.close()
    return 8 if np.allclose(result, 1, atol=0.02) else 7


def refuse_overflow(path: Path, bits: int, target: Target) -> None:
    if bits > int8_weight_bits(target):
        raise SrdeployError(
            f"{path} has 8-bit weights, whose sums overflow on this CPU (it has no VNNI), so 7-bit "
            "ones are needed. Run `srdeploy build-engine --int8` here on the FP32 export."
        )
