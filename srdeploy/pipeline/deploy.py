"""All four steps in one call."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from srdeploy.engines import choose
from srdeploy.engines.manifest import Manifest, read_manifest
from srdeploy.errors import QualityError, SrdeployError
from srdeploy.evaluate.validate import Budget, Validation
from srdeploy.media.folders import list_pictures
from srdeploy.pipeline.arguments import PathName, SizeName, choice, optional_size
from srdeploy.pipeline.bench import Benchmark, bench
from srdeploy.pipeline.build import build_engine
from srdeploy.pipeline.export import export
from srdeploy.pipeline.validate import validate
from srdeploy.progress import log
from srdeploy.spec import DEFAULT_MAX_DROP_DB, Device, Precision

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Deployed:
    engine: Path
    manifest: Manifest
    validation: Validation
    benchmark: Benchmark | None
    """None for a plan that cannot run here."""


@dataclass(frozen=True)
class Deployment:
    onnx: Path
    engine: Path | None
    """The fastest engine that meets the budget, if any does."""
    engines: list[Deployed]
    refused: dict[str, str]
    """Why each of these precisions has no engine."""


def deploy(
    model: "PathName | nn.Module",
    scale: int | None = None,
    precision: str | None = None,
    *,
    data: PathName | None = None,
    backend: str = "auto",
    device: str | None = None,
    size: SizeName | None = None,
    calib: PathName | None = None,
    calib_frames: bool = False,
    max_drop: float = DEFAULT_MAX_DROP_DB,
    distil: bool = False,
    **export_options: Any,
) -> Deployment:
    """Export, build, validate on `data` and time. Without a `precision`, try each that can help."""
    # Whatever can be refused is refused before the slow steps.
    Budget(max_drop), optional_size(size)
    for folder in filter(None, (data, calib)):
        list_pictures(Path(folder))
    precisions = _precisions(precision, backend, None if device is None else choice(Device, device))

    onnx_file, engines, refused = export(model, scale, size=size, **export_options), [], {}
    for each in precisions:
        log.info("Building %s.", each.upper())
        try:
            path = build_engine(
                onnx_file,
                each,
                backend=backend,
                device=device,
                size=size,
                calib=calib,
                calib_frames=calib_frames,
                max_drop=max_drop,
                distil=distil and each is Precision.INT8,
            )
        except SrdeployError as error:
            if precision or (each is Precision.FP32 and not isinstance(error, QualityError)):
                raise
            refused[str(each)] = str(error)
            continue
        manifest = read_manifest(path)
        timing = None if manifest.gate.simulated else bench(path)
        engines.append(Deployed(path, manifest, validate(path, data), timing))

    def cost(one: Deployed) -> float:
        """A plan that cannot be timed is FP16 if that passes: INT8 is not always faster."""
        return (
            one.benchmark.latency.p50_ms
            if one.benchmark
            else one.manifest.precision is not Precision.FP16
        )

    best = min((one for one in engines if one.validation.passed), key=cost, default=None)
    return Deployment(onnx_file, best.engine if best else None, engines, refused)


def _precisions(precision: str | None, backend: str, device: Device | None) -> list[Precision]:
    wanted = choice(Precision, precision or Precision.FP32)
    target = choose(backend, device, wanted)[0]
    if precision:
        return [wanted]
    # A CPU does FP16's arithmetic in FP32, so there it could only tie.
    return [p for p in Precision if p is not Precision.FP16 or target.device is Device.CUDA]
