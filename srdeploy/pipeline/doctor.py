"""What is installed, and what can run here."""

import platform
from dataclasses import dataclass
from importlib import metadata

from srdeploy import __version__
from srdeploy.engines import BACKENDS, Target, choose
from srdeploy.engines.hardware import cpu, gpu
from srdeploy.spec import Precision

PACKAGES = (
    *("torch", "onnx", "onnxsim", "onnxruntime", "onnxruntime-gpu", "openvino"),
    *("tensorrt", "tensorrt-rtx", "cuda-bindings", "spandrel"),
)


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    cpu: str
    gpu: str | None
    backends: dict[str, str]
    """Either "ready" or what stands in the way."""
    auto: list[str]
    warnings: list[str]


def versions() -> dict[str, str]:
    found = {"srdeploy": __version__, "python": platform.python_version()}
    return found | {name: d.version for name in PACKAGES for d in metadata.distributions(name=name)}


def doctor() -> Diagnosis:
    backends, found, installed = {}, gpu(), versions()
    for name, traits in BACKENDS.items():
        for target in (Target(name, device) for device in traits.devices):
            obstacle = target.obstacle()
            if (
                obstacle
                and traits.builds_without_device
                and "tensorrt-rtx" in installed
                and not found
            ):
                obstacle = "builds plans, but there is no GPU to run them"
            backends[str(target)] = obstacle or "ready"
    warnings = []
    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        warnings.append(
            "onnxruntime and onnxruntime-gpu share their files. Uninstall both, then install one."
        )
    auto = [str(target) for target in choose("auto", None, Precision.FP32)]
    return Diagnosis(installed, cpu(), found.name if found else None, backends, auto, warnings)
