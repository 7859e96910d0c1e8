"""TensorRT 10.3 and later, and TensorRT-RTX, by one strongly typed path. The engine is a plan."""

from srdeploy.engines.tensorrt.builder import build
from srdeploy.engines.tensorrt.library import obstacle
from srdeploy.engines.tensorrt.runner import load

__all__ = ["build", "load", "obstacle"]
