"""The interface behind which every runtime, and PyTorch itself, runs a network."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from srdeploy.errors import SrdeployError
from srdeploy.spec import Array, Device, ModelSpec, Precision, ShapeRange, Size

MAX_TENSOR_ELEMENTS = 2**31 - 1
"""TensorRT's limit. Holding every backend to it also keeps one tensor below 8 GB."""
ANY_SIZE = ShapeRange(Size(1, 1), Size(240, 135), Size(16384, 16384), max_batch=1024)


@dataclass(frozen=True)
class BuildConfig:
    """All that a backend is told. It compiles the graph as given: precision is in the graph."""

    spec: ModelSpec
    precision: Precision
    shapes: ShapeRange
    device: Device


@dataclass(frozen=True)
class Built:
    """What a backend says about an engine that it has written."""

    runtime: str
    runtime_version: str
    notes: tuple[str, ...] = ()


class Runner(Protocol):
    """One loaded engine. It may assume valid input and one caller at a time."""

    def run(self, batch: Array) -> Array:
        """The graph's output, in an array that the caller owns."""

    def close(self) -> None: ...


class Backend(Protocol):
    """The functions of a backend's module."""

    def build(self, graph: Path, output: Path, config: BuildConfig) -> Built: ...

    def load(self, engine: Path, config: BuildConfig, built: Built) -> Runner: ...


class Engine:
    """A runner with its input checked and its calls serialised. Usable in `with`."""

    def __init__(self, runner: Runner, spec: ModelSpec, shapes: ShapeRange = ANY_SIZE) -> None:
        self.runner, self.spec, self.shapes = runner, spec, shapes
        self._lock = threading.Lock()
        self._closed = False

    def run(self, batch: Array) -> Array:
        """Run the graph on its own input form (see `Io`). Safe to call from several threads."""
        batch = self._checked(np.asarray(batch))
        with self._lock:
            if self._closed:
                raise SrdeployError("This engine is closed. Load it again.")
            return self.runner.run(batch)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self.runner.close()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, batch: Array) -> Array:
        spec, shapes = self.spec, self.shapes
        if (
            batch.ndim != 4
            or batch.dtype.kind != np.dtype(spec.dtype).kind
            or (batch.dtype.kind == "u" and batch.dtype != np.uint8)
            or batch.shape != spec.shape(spec.size(batch.shape), len(batch))
        ):
            raise SrdeployError(
                f"The input is {batch.dtype} {batch.shape}, but this engine takes "
                f"{np.dtype(spec.dtype)} shaped like {spec.shape(shapes.opt)}. Convert it, or "
                "use upscale() for pictures."
            )
        size = spec.size(batch.shape)
        if not shapes.accepts(size) or not 1 <= len(batch) <= shapes.max_batch:
            raise SrdeployError(
                f"The input is {len(batch)} x {size}, but this engine takes up to "
                f"{shapes.max_batch} x {shapes}. Use upscale(), which tiles, or rebuild with "
                "another --size, --max-size or --max-batch."
            )
        if size.width % spec.size_multiple or size.height % spec.size_multiple:
            raise SrdeployError(
                f"The input is {size}, but this network needs multiples of "
                f"{spec.size_multiple}. Pad it, or use upscale(), which does."
            )
        if len(batch) * size.pixels * spec.widest > MAX_TENSOR_ELEMENTS:
            raise SrdeployError(
                f"The input is {len(batch)} x {size}, but this network takes at most "
                f"{MAX_TENSOR_ELEMENTS // spec.widest} pixels at once. Use upscale(), which tiles."
            )
        return np.ascontiguousarray(batch, spec.dtype)
