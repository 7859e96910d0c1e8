"""OpenVINO on the CPU. The engine is its IR: an XML file with the weights beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from srdeploy.engines.base import CPU_FP16_NOTE, BuildConfig, Built, LayerTime, weights_path
from srdeploy.errors import SrdeployError
from srdeploy.spec import Array, Device, Precision

# Left alone, OpenVINO computes in BF16 or FP16 on CPUs that have them.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}


def obstacle(device: Device) -> str | None:
    return None


def build(graph: Path, output: Path, config: BuildConfig) -> Built:
    draft = output.with_name("draft.xml")
    try:
        ov.save_model(ov.Core().read_model(graph), draft, compress_to_fp16=False)
    except (RuntimeError, ov.frontend.OpConversionFailure) as error:
        raise _refusal(error) from error
    draft.with_suffix(".bin").replace(weights_path(output))
    draft.replace(output)
    widened = config.precision is Precision.FP16
    return Built("OpenVINO", ov.__version__.split("-")[0], (CPU_FP16_NOTE,) if widened else ())


def load(engine: Path, config: BuildConfig, built: Built) -> "OpenVinoRunner":
    return OpenVinoRunner(engine, config)


class OpenVinoRunner:
    def __init__(self, engine: Path, config: BuildConfig) -> None:
        self._engine, self._spec = engine, config.spec
        self._request = self._compile(SETTINGS)

    def run(self, batch: Array) -> Array:
        return self._infer(self._request, batch)

    def profile(self, batch: Array, runs: int) -> list[LayerTime]:
        request = self._compile(SETTINGS | {"PERF_COUNT": "YES"})

        def totals(count: int) -> list[float]:
            return [i.real_time.total_seconds() * 1e3 * count for i in request.profiling_info]

        # The counters are means since the start, and the first run also allocates.
        self._infer(request, batch)
        first = totals(1)
        for _ in range(runs):
            self._infer(request, batch)
        return [
            LayerTime(i.node_name, f"{i.node_type} {i.exec_type}", max(0, total - cold) / runs)
            for i, cold, total in zip(request.profiling_info, first, totals(runs + 1), strict=True)
            if total
        ]

    def close(self) -> None:
        del self._request

    def _infer(self, request: Any, batch: Array) -> Array:
        """Read from the caller's array and write into a new one, with no copy of either."""
        result = np.empty(self._spec.output_shape(batch.shape), self._spec.dtype)
        request.set_output_tensor(ov.Tensor(result, shared_memory=True))
        request.infer(batch, share_inputs=batch.flags.writeable, share_outputs=True)
        return result

    def _compile(self, settings: dict[str, str]) -> Any:
        core = ov.Core()
        try:
            weights = ov.Tensor(np.fromfile(weights_path(self._engine), np.uint8))
            model = core.read_model(self._engine.read_bytes(), weights)
            return core.compile_model(model, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise _refusal(error) from error


def _refusal(error: Exception) -> SrdeployError:
    reason = " ".join(line for line in str(error).splitlines() if "Exception from" not in line)
    return SrdeployError(f"OpenVINO cannot compile the graph: {reason} Try --backend onnxruntime.")
