"""The interface behind which every runtime, and PyTorch itself, runs a network."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import numpy as np

from srdeploy.errors import SrdeployError
from srdeploy.spec import Array, Device, ModelSpec, Precision, ShapeRange, Size

MAX_TENSOR_ELEMENTS = 2**31 - 1
"""TensorRT's limit. Holding every backend to it also keeps one tensor below 8 GB."""
USUAL_SIZE = Size(240, 135)
MAX_SIZE = Size(16384, 16384)
MAX_BATCH = 256
CPU_FP16_NOTE = "The weights are FP16, but the CPU does the arithmetic in FP32, so it is no faster."


def any_size(spec: ModelSpec) -> ShapeRange:
    """Every size that the network itself takes."""
    if spec.frozen_size:
        return ShapeRange(spec.frozen_size, spec.frozen_size, spec.frozen_size)
    usual = USUAL_SIZE.rounded_up(spec.size_multiple)
    return ShapeRange(
        Size(spec.min_side, spec.min_side), usual, MAX_SIZE, MAX_BATCH if spec.batched else 1
    )


def weights_path(engine: Path) -> Path:
    """Where a runtime that keeps weights in a file of their own has them."""
    return engine.with_name(engine.name.removesuffix(".xml") + ".bin")


@dataclass(frozen=True)
class BuildConfig:
    """All that a backend is told. It compiles the graph as given: precision is in the graph."""

    spec: ModelSpec
    precision: Precision
    shapes: ShapeRange
    device: Device


@dataclass(frozen=True)
class Kernel:
    """One step of a compiled engine, as the build log lists it."""

    kind: str
    precision: str
    layers: tuple[str, ...]
    """The ONNX nodes that it covers."""


@dataclass(frozen=True)
class Built:
    """What a backend says about an engine that it has written."""

    runtime: str
    runtime_version: str
    notes: tuple[str, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    activation_bytes: int | None = None


@dataclass(frozen=True)
class LayerTime:
    name: str
    kind: str
    ms: float


class Runner(Protocol):
    """One loaded engine. It may assume valid input and one caller at a time."""

    def run(self, batch: Array) -> Array:
        """The graph's output, in an array that the caller owns."""

    def close(self) -> None: ...


@runtime_checkable
class GpuRunner(Protocol):
    """A runner whose time can be told apart from that of its copies."""

    def rerun(self) -> None:
        """Compute again on the last input, which is still on the device, and wait."""

    def device_bytes(self) -> int: ...


@runtime_checkable
class Profiler(Protocol):
    def profile(self, batch: Array, runs: int) -> list[LayerTime]:
        """Times per run. A layer that is listed more than once took their sum."""


class Backend(Protocol):
    """The functions of a backend's module."""

    def obstacle(self, device: Device) -> str | None:
        """Why the runtime cannot use a device that this machine has, and what to do."""

    def build(self, graph: Path, output: Path, config: BuildConfig) -> Built: ...

    def load(self, engine: Path, config: BuildConfig, built: Built) -> Runner: ...


@dataclass(frozen=True)
class FunctionRunner:
    function: Callable[[Array], Array]

    def run(self, batch: Array) -> Array:
        return self.function(batch)

    def close(self) -> None:
        pass


class Engine:
    """A runner with its input checked and its calls serialised. Usable in `with`."""

    def __init__(self, runner: Runner, spec: ModelSpec, shapes: ShapeRange | None = None) -> None:
        self.runner, self.spec, self.shapes = runner, spec, shapes or any_size(spec)
        self._lock = threading.Lock()
        self._closed = False

    def run(self, batch: Array) -> Array:
        """Run the graph on its own input form (see `Io`). Safe to call from several threads."""
        batch = self._checked(np.asarray(batch))
        with self._lock:
            if self._closed:
                raise SrdeployError("This engine is closed. Load it again.")
            return self.runner.run(batch)

    def for_small_frames(self) -> "Engine | None":
        """The same network for sizes below this engine's range, where one can be had."""
        return None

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
        self.check_size(spec.size(batch.shape), len(batch))
        return np.ascontiguousarray(batch, spec.dtype)

    def check_size(self, size: Size, batch: int = 1) -> None:
        spec, shapes = self.spec, self.shapes
        if not shapes.accepts(size) or not 1 <= batch <= shapes.max_batch:
            raise SrdeployError(
                f"The input is {batch} of {size}, but this engine takes up to {shapes.max_batch} "
                f"of {shapes}. Use upscale, which tiles, or rebuild with another --size, "
                "--max-size or --max-batch."
            )
        if size != size.rounded_up(spec.size_multiple):
            raise SrdeployError(
                f"The input is {size}, but this network needs multiples of "
                f"{spec.size_multiple}. Pad it, or use upscale, which does."
            )
        if batch * size.pixels * spec.widest > MAX_TENSOR_ELEMENTS:
            raise SrdeployError(
                f"The input is {batch} of {size}, but this network takes at most "
                f"{MAX_TENSOR_ELEMENTS // spec.widest} pixels at once. Use upscale, which tiles."
            )
