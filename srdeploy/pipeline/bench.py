"""An engine's speed and memory."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from srdeploy.engines.base import Engine, GpuRunner, LayerTime, Profiler
from srdeploy.engines.hardware import describe
from srdeploy.engines.manifest import Manifest, read_manifest
from srdeploy.errors import SrdeployError
from srdeploy.evaluate.memory import peak_bytes, print_peak
from srdeploy.evaluate.timing import Latency, noise, take_turns
from srdeploy.pipeline.arguments import PathName, SizeName, optional_size
from srdeploy.pipeline.load import load
from srdeploy.progress import log
from srdeploy.spec import Array, Device, Io, Size

PROFILE_RUNS = 5
PLAIN_BYTES = 32


@dataclass(frozen=True)
class Benchmark:
    size: Size
    batch: int
    latency: Latency
    """From one NumPy array to another, so with any copies to and from a GPU."""
    latency_without_copies: Latency | None
    frames_per_second: float
    output_megapixels_per_second: float
    peak_memory_mb: float
    """Resident memory of a new process that only loads and runs the engine."""
    gpu_memory_mb: float | None
    pytorch_latency: Latency | None
    pytorch_hardware: str | None
    speedup: float | None
    hardware: str
    runtime: str
    layers: list[LayerTime]


def bench(
    engine: PathName,
    size: SizeName | None = None,
    *,
    batch: int = 1,
    seconds: float = 3.0,
    pytorch: bool = True,
    profile: bool = False,
) -> Benchmark:
    """Time the engine, taking turns with its PyTorch module (eager, FP32) if that can be had."""
    path = Path(engine)
    manifest = read_manifest(path)
    spec, frame_size = manifest.spec, optional_size(size) or manifest.shapes.opt
    if not 0 < seconds < float("inf") or not 1 <= batch <= manifest.shapes.max_batch:
        raise SrdeployError(
            f"--seconds is {seconds} and --batch is {batch}, but they must be above 0 and from 1 "
            f"to {manifest.shapes.max_batch}. Change them, or rebuild with a larger --max-batch."
        )
    with load(path) as loaded:
        loaded.check_size(frame_size, batch)
        frames, runner = noise(spec, frame_size, batch), loaded.runner
        calls: dict[str, Callable[[], object]] = {"engine": partial(loaded.run, frames)}
        if isinstance(runner, GpuRunner):
            loaded.run(frames)
            calls["resident"] = runner.rerun
        baseline = _pytorch(path, manifest, frame_size, batch) if pytorch else None
        if baseline:
            calls["pytorch"] = baseline[0]
        times = take_turns(calls, seconds)
        layers = _profile(loaded, frames) if profile else []
        gpu_mb = runner.device_bytes() / 1e6 if isinstance(runner, GpuRunner) else None
    per_second = 1000 * batch / times["engine"].p50_ms
    return Benchmark(
        size=frame_size,
        batch=batch,
        latency=times["engine"],
        latency_without_copies=times.get("resident"),
        frames_per_second=per_second,
        output_megapixels_per_second=per_second * frame_size.pixels * spec.scale**2 / 1e6,
        peak_memory_mb=peak_bytes(__name__, str(path.absolute()), str(frame_size), str(batch))
        / 1e6,
        gpu_memory_mb=gpu_mb,
        pytorch_latency=times.get("pytorch"),
        pytorch_hardware=baseline and describe(baseline[1]),
        speedup=baseline and times["pytorch"].p50_ms / times["engine"].p50_ms,
        hardware=describe(manifest.device),
        runtime=f"{manifest.built.runtime} {manifest.built.runtime_version}",
        layers=layers,
    )


def _pytorch(
    path: Path, manifest: Manifest, size: Size, batch: int
) -> tuple[Callable[[], object], Device] | None:
    import psutil

    from srdeploy.pipeline.validate import reference_of

    try:
        module = reference_of(path, manifest).module
    except SrdeployError as error:
        log.info("PyTorch is not timed. %s", error)
        return None
    if module is None:
        return None
    # The plain network can hold many more channels at output size than the engine does.
    if size.pixels * batch * manifest.spec.widest * PLAIN_BYTES > psutil.virtual_memory().available:
        log.info("PyTorch is not timed, because at %s it may not fit in memory.", size)
        return None
    import torch

    device = manifest.device if torch.cuda.is_available() else Device.CPU
    module, frames = module.to(str(device)), noise(replace(manifest.spec, io=Io.FLOAT), size, batch)
    return torch.no_grad()(lambda: module(torch.from_numpy(frames).to(str(device))).cpu()), device


def _profile(engine: Engine, frames: Array) -> list[LayerTime]:
    """Slowest first, with a layer's strips counted together."""
    assert isinstance(engine.runner, Profiler)
    totals: dict[tuple[str, str], float] = {}
    for layer in engine.runner.profile(frames, PROFILE_RUNS):
        key = re.sub(r"/copy(_\d+)?|/WithoutBiases|:\d+", "", layer.name), layer.kind
        totals[key] = totals.get(key, 0) + layer.ms
    return sorted((LayerTime(*key, ms) for key, ms in totals.items()), key=lambda layer: -layer.ms)


def _load_and_run(path: str, size: str, batch: str) -> None:
    with load(path) as engine:
        for _ in range(2):
            engine.run(noise(engine.spec, Size.parse(size), int(batch)))


if __name__ == "__main__":
    print_peak(partial(_load_and_run, *sys.argv[1:]))
