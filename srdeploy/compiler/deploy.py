"""All four steps in one call: export, build, validate and time."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from srdeploy.artifacts import store
from srdeploy.artifacts.manifest import Manifest, read_manifest
from srdeploy.backends.hardware import describe
from srdeploy.compiler.build import build, engine_for, targets_for
from srdeploy.compiler.export import export, macs_per_pixel, stored_export
from srdeploy.compiler.precision import RECIPES
from srdeploy.compiler.request import BuildRequest, ExportRequest
from srdeploy.compiler.stock import bench_beside_stock
from srdeploy.errors import SrdeployError
from srdeploy.graph.metadata import describe_export
from srdeploy.media.folders import list_pictures
from srdeploy.models import ARCHITECTURES, shipped_weights
from srdeploy.progress import log
from srdeploy.quality.bench import Benchmark
from srdeploy.quality.frame_rate import FrameRate, frame_rate
from srdeploy.quality.gate import Validation
from srdeploy.quality.timing import clearly_fastest
from srdeploy.quality.validate import validate
from srdeploy.spec import Precision

if TYPE_CHECKING:
    from torch import nn

AUTO = "auto"
MAX_PRECISION_GAIN = 5
"""A model this many times too slow is not tried in the lower precisions."""
FAR_HEAVIER = 3
"""In multiply-adds. With less between them, the heavier of two models can be the faster."""
BENCH_SECONDS = 2.0


@dataclass(frozen=True)
class Measured:
    validation: Validation
    benchmark: Benchmark | None
    """None for an engine that cannot run here."""


@dataclass(frozen=True)
class Deployed(Measured):
    engine: Path
    manifest: Manifest
    frame_rate: FrameRate | None = None
    """Where a rate was asked for."""


@dataclass(frozen=True)
class Deployment:
    onnx: Path
    engine: Path | None
    """The fastest engine that meets the budget, and the frame rate if one was asked for."""
    engines: list[Deployed]
    refused: dict[str, str]
    """Why each of these precisions has no engine."""


def deploy(
    model: "str | nn.Module",
    exported: ExportRequest,
    request: BuildRequest,
    data: Path | None = None,
    fps: float | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> Deployment:
    """Build and measure each precision that can help, or the one that was asked for."""
    # Whatever can be refused is refused before the slow steps.
    for folder in filter(None, (data, request.calib)):
        list_pictures(folder)
    precisions = _precisions(request)
    _check_frame_rate(fps, request, model)
    if fps and model == AUTO:
        model = _best_shipped(exported, request, fps)
    onnx_file, engines, refused = export(model, exported, output, overwrite), [], {}
    if not request.precision:
        unsafe = describe_export(onnx_file).spec.unsafe_precisions
        precisions = [precision for precision in precisions if precision not in unsafe]
    for precision in precisions:
        log.info("Building %s.", precision.upper())
        distil = request.distil and (precision is Precision.INT8 or request.precision is not None)
        try:
            path = build(
                onnx_file, replace(request, precision=precision, distil=distil), None, False
            )
        except SrdeployError as error:
            if request.precision or precision is Precision.FP32:
                raise
            refused[str(precision)] = str(error)
        else:
            rate = frame_rate(path, request.size, fps) if fps and request.size else None
            engines.append(replace(measure(path, data, request), frame_rate=rate))
    good = [e for e in engines if e.validation.passed and (not e.frame_rate or e.frame_rate.met)]
    best = _fastest(good)
    return Deployment(onnx_file, best.engine if best else None, engines, refused)


def measure(engine: Path, data: Path | None, request: BuildRequest) -> Deployed:
    """Validate and time an engine, unless the store has its figures from this machine."""
    manifest = read_manifest(engine)

    def make() -> Measured:
        simulated = manifest.target.why_unavailable()
        timing = None if simulated else bench_beside_stock(engine, seconds=BENCH_SECONDS)
        return Measured(validate(engine, data, reference=request.reference), timing)

    key = store.key(
        *("figures", manifest.sha256, manifest.config, manifest.backend, request.reference),
        *(data, store.fingerprint(data), describe(manifest.device)),
    )
    found = store.document(key, "figures; `srdeploy bench` times it anew", Measured, make)
    return Deployed(found.validation, found.benchmark, engine, manifest)


def _check_frame_rate(fps: float | None, request: BuildRequest, model: object) -> None:
    if (fps is not None or model == AUTO) and not (fps and 0 < fps < math.inf and request.size):
        raise SrdeployError(
            "A frame rate needs --fps above 0 and the frames' --size, such as --size 640x360 "
            f"--fps 30.{' The model auto is chosen by it.' * (model == AUTO)}"
        )
    if fps and (why := (target := targets_for(request)[0]).why_unavailable()):
        raise SrdeployError(f"--fps times {target}, but {why}. Run this on the target machine.")


def _best_shipped(exported: ExportRequest, request: BuildRequest, fps: float) -> str:
    """Name the shipped model with the best PSNR that keeps up, or else the fastest."""
    if exported.scale is None or not (names := _shipped_by_quality(exported.scale)):
        raise SrdeployError("The model auto needs a --scale for which weights ship: 2, 3, 4 or 8.")
    assert request.size is not None
    rates, lightest = dict.fromkeys(names, 0.0), math.inf
    for name in names:
        if (macs := macs_per_pixel(stored_export(name, exported))) > FAR_HEAVIER * lightest:
            log.info("%s is passed over: it is far more work than a model that was too slow.", name)
            continue
        lightest = min(lightest, macs)
        for precision in _precisions(request):
            try:
                engine = engine_for(name, exported, replace(request, precision=precision))
            except SrdeployError as error:
                log.info("No %s engine of %s. %s", precision.upper(), name, error)
                continue
            found = frame_rate(engine, request.size, fps)
            log.info(
                "%s in %s keeps up with %.1f frames/s.", name, precision.upper(), found.p99_fps
            )
            rates[name] = max(rates[name], found.p99_fps)
            if found.met:
                return name
            if found.latency.best_ms * fps > 1000 * MAX_PRECISION_GAIN:
                break
    return max(rates, key=rates.__getitem__)


def _precisions(request: BuildRequest) -> list[Precision]:
    targets = targets_for(request)
    if request.precision:
        return [request.precision]
    return [
        precision
        for precision, recipe in RECIPES.items()
        if any(precision in t.precisions and t.device in recipe.faster_on for t in targets)
    ]


def _shipped_by_quality(scale: int) -> list[str]:
    """List the shipped models, best first by their PSNR on the held-out training pictures."""
    from srdeploy.models.weights_file import read_weights

    scores = {
        name: info.training["validation_psnr_db"]
        for name in ARCHITECTURES
        if (path := shipped_weights(name).get(scale)) and (info := read_weights(path)[1])
    }
    return sorted(scores, key=lambda name: -scores[name])


def _fastest(engines: list[Deployed]) -> Deployed | None:
    """Choose among engines that are listed from the most exact to the least."""
    times = [one.benchmark.latency.best_ms for one in engines if one.benchmark]
    if len(times) < len(engines):  # Untimed, FP16 is the safe choice: INT8 is not always faster.
        return min(engines, key=lambda one: one.manifest.precision is not Precision.FP16)
    return engines[clearly_fastest(times)] if engines else None
