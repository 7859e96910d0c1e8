"""ONNX Runtime, on its CPU or CUDA provider. The engine is an ONNX file."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from srdeploy.engines.base import CPU_FP16_NOTE, BuildConfig, Built, LayerTime
from srdeploy.errors import SrdeployError
from srdeploy.spec import Array, Device, Precision

PROVIDERS = {Device.CPU: "CPUExecutionProvider", Device.CUDA: "CUDAExecutionProvider"}
ERRORS = tuple(
    getattr(ort.capi.onnxruntime_pybind11_state, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
)
"""What ONNX Runtime raises for a graph or an input that it cannot handle."""
FATAL_ONLY = 4


def obstacle(device: Device) -> str | None:
    if device is Device.CPU:
        return None
    if PROVIDERS[device] not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
    try:
        _session(Path(ort.__file__).parent / "datasets" / "sigmoid.onnx", device, _options())
    except SrdeployError:
        return "its CUDA provider cannot start; install onnxruntime-gpu[cuda,cudnn]"
    return None


def build(graph: Path, output: Path, config: BuildConfig) -> Built:
    _copy_with_unsigned_activations(graph, output)
    widened = config.device is Device.CPU and config.precision is Precision.FP16
    return Built("ONNX Runtime", ort.__version__, (CPU_FP16_NOTE,) if widened else ())


def _copy_with_unsigned_activations(source: Path, output: Path) -> None:
    """The same grid as uint8 around 128, which is what ONNX Runtime has x86 kernels for."""
    import onnx_ir as ir  # Loading an engine does not need it.

    model = ir.load(source, format="protobuf")
    graph = model.graph
    middle = ir.val(
        "middle_level", ir.DataType.UINT8, [], const_value=ir.tensor(np.array(128, np.uint8))
    )
    for node in graph:
        if node.op_type == "QuantizeLinear":
            graph.register_initializer(middle)
            node.outputs[0].type = ir.TensorType(ir.DataType.UINT8)
            for each in (node, *node.successors()):
                each.replace_input_with(2, middle)
    for value in [value for value in graph.initializers.values() if not value.uses()]:
        del graph.initializers[str(value.name)]
    ir.save(model, output, format="protobuf")


def load(engine: Path, config: BuildConfig, built: Built) -> "OnnxRuntimeRunner":
    return OnnxRuntimeRunner(engine, config)


class OnnxRuntimeRunner:
    def __init__(self, engine: Path, config: BuildConfig) -> None:
        self._engine, self._device = engine, config.device
        self._session = _session(engine, config.device, _options())
        self._input = self._session.get_inputs()[0].name

    def run(self, batch: Array) -> Array:
        return self._session.run(None, {self._input: batch})[0]

    def profile(self, batch: Array, runs: int) -> list[LayerTime]:
        with tempfile.TemporaryDirectory() as folder:
            options = _options()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = _session(self._engine, self._device, options)
            for _ in range(runs + 1):
                session.run(None, {self._input: batch})
            events = json.loads(Path(session.end_profiling()).read_bytes())
        kernels = [event for event in events if event["name"].endswith("_kernel_time")]
        return [
            LayerTime(
                event["name"].removesuffix("_kernel_time"),
                event["args"]["op_name"],
                event["dur"] / 1000 / runs,
            )
            for event in kernels[len(kernels) // (runs + 1) :]  # The first run also allocates.
        ]

    def close(self) -> None:
        del self._session


def literal_session(graph: bytes) -> Any:
    """A CPU session that computes Q/DQ in float, exactly as the standard defines it."""
    options = _options()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.enable_cpu_mem_arena = False
    return _session(graph, Device.CPU, options)


def _options() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # Spinning between calls would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _session(graph: Path | bytes, device: Device, options: Any) -> Any:
    settings = {}
    if device is Device.CUDA:
        ort.preload_dlls()
        settings = {"use_tf32": "0"}
    try:
        session = ort.InferenceSession(
            graph, options, [(PROVIDERS[device], settings)], enable_fallback=False
        )
    except (*ERRORS, RuntimeError) as error:
        raise SrdeployError(
            f"ONNX Runtime cannot load the graph: {error} Use operators that it supports."
        ) from error
    if session.get_providers()[0] != PROVIDERS[device]:
        raise SrdeployError(
            "ONNX Runtime's CUDA provider did not start. Install onnxruntime-gpu[cuda,cudnn], "
            "or build with --device cpu."
        )
    return session
