"""PyTorch running the optimised graph, for GPUs without TensorRT. The engine is an ONNX file."""

import shutil
from pathlib import Path

import onnx_ir as ir
import torch

from srdeploy.engines.base import BuildConfig, Built
from srdeploy.engines.torch.interpreter import GraphModule
from srdeploy.engines.torch.runner import CudaRunner, TorchRunner, runner_for
from srdeploy.spec import Device

__all__ = ["CudaRunner", "GraphModule", "TorchRunner", "build", "load", "obstacle", "runner_for"]


def obstacle(device: Device) -> str | None:
    if device is Device.CUDA and not torch.cuda.is_available():
        return "this PyTorch has no CUDA support; install a CUDA build"
    return None


def build(graph: Path, output: Path, config: BuildConfig) -> Built:
    GraphModule(ir.load(graph, format="protobuf"), config.device)
    shutil.copyfile(graph, output)
    notes = () if config.shapes.fixed else ("Give --size to have it compiled with torch.compile.",)
    return Built("PyTorch", str(torch.__version__), notes)


def load(engine: Path, config: BuildConfig, built: Built) -> TorchRunner:
    module = GraphModule(ir.load(engine, format="protobuf"), config.device)
    # Each shape would be compiled anew, which only pays where there is one.
    return runner_for(module, config.device, compiled=config.shapes.fixed)
