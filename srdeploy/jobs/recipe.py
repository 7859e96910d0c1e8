"""The build that a job gets: tuned, and in a lower precision, only as far as the job repays."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from srdeploy.artifacts import store
from srdeploy.backends.hardware import describe
from srdeploy.compiler.precision import RECIPES
from srdeploy.compiler.request import BuildRequest
from srdeploy.errors import SrdeployError
from srdeploy.files import sha256
from srdeploy.progress import log
from srdeploy.runtime.load import load
from srdeploy.spec import Device, ModelSpec, Precision, Size


@dataclass(frozen=True)
class Effort:
    """The work from which a step repays itself: a part grows with the network, a part does not."""

    pixels: float
    macs: float


COMPILING_ON_LOAD = Effort(0, 3e11)
TUNING = Effort(3e7, 3e12)
CALIBRATION = Effort(6e7, 2e13)
GPU_SPEED = 30
"""A GPU's builds take no less time than a CPU's, but its frames take about this much less."""
TIMING_SECONDS = 2
MAX_FIXED_PIXELS = {Device.CPU: 512 * 512, Device.CUDA: 1920 * 1080}
"""Larger frames run in tiles, and so need an engine that takes a range of sizes."""


@dataclass(frozen=True)
class Recipe:
    """How to get a job's engine on the machine that will run it."""

    spec: ModelSpec
    path: Path
    """An export, or an engine if there is no `build`."""
    build: BuildRequest | None = None
    pixels: int = 0
    """In all of the job's inputs."""
    video: Path | None = None
    frame: Size | None = None
    device: str | None = None
    threads: int | None = None
    """These two replace what an engine was built with."""

    def engine(self) -> Path:
        """Give the engine's path, building it through the store if it is not there."""
        if self.build is None:
            return self.path
        from srdeploy.compiler.build import stored_engine, targets_for

        build, targets = self.build, targets_for(self.build)
        device = targets[0].device
        quick = [t for t in targets if not t.backend.compiles_on_load]
        if quick and quick[0] != targets[0] and not self._repays(COMPILING_ON_LOAD, device):
            build = replace(build, backend=quick[0].name)
        if self.video and build.precision not in (None, Precision.FP32):
            build = _calibrated(build, self.video)
        if not self._repays(TUNING, device):
            return stored_engine(self.path, replace(build, tune=False))
        if (
            self.frame
            and self.frame.pixels <= MAX_FIXED_PIXELS[device]
            and not self.spec.frozen_size
        ):
            build = replace(build, size=self.spec.padded(self.frame))
        if (
            self.video
            and build.precision is None
            and (lower := self._lower_precisions(build, device))
        ):
            build = self._fastest(build, lower, self.video)
        return stored_engine(self.path, build)

    def _lower_precisions(self, build: BuildRequest, device: Device) -> list[Precision]:
        """List those that may be faster. INT8 needs calibrating, and so a longer video."""
        from srdeploy.compiler.build import targets_for

        offered = {precision for target in targets_for(build) for precision in target.precisions}
        return [
            precision
            for precision, recipe in RECIPES.items()
            if precision in offered - {Precision.FP32, *self.spec.unsafe_precisions}
            and device in recipe.faster_on
            and (precision is not Precision.INT8 or self._repays(CALIBRATION, device))
        ]

    def _repays(self, effort: Effort, device: Device) -> bool:
        from srdeploy.compiler.export import macs_per_pixel

        spare = self.pixels // (GPU_SPEED if device is Device.CUDA else 1) - effort.pixels
        return spare > 0 and spare * macs_per_pixel(self.path) > effort.macs

    def _fastest(self, plain: BuildRequest, lower: list[Precision], clip: Path) -> BuildRequest:
        """Find the fastest precision that passes the gate on the video's own frames."""
        from srdeploy.compiler.build import stored_engine

        requests = {p: _calibrated(replace(plain, precision=p), clip) for p in lower}

        def choose() -> _Choice:
            engines = {Precision.FP32: stored_engine(self.path, plain)}
            for precision, request in requests.items():
                log.info("The video is long, so %s is tried on its frames.", precision.upper())
                try:
                    engines[precision] = stored_engine(self.path, request)
                except SrdeployError as error:
                    log.info("%s is not used. %s", precision.upper(), error)
            return _Choice(_fastest_of(engines))

        machine = [describe(device) for device in Device]
        key = store.key(
            "precision", sha256(self.path), plain, lower, store.fingerprint(clip), machine
        )
        precision = store.document(key, "choice of precision", _Choice, choose).precision
        log.info("Using %s, the fastest precision that passes the gate.", precision.upper())
        return requests.get(precision, plain)


@dataclass(frozen=True)
class _Choice:
    precision: Precision


def _calibrated(build: BuildRequest, clip: Path) -> BuildRequest:
    """Calibrate and judge on the video's own frames, unless other pictures were given."""
    return build if build.calib else replace(build, calib=clip, calib_frames=True)


def _fastest_of(engines: dict[Precision, Path]) -> Precision:
    """Time engines that are listed from the most exact."""
    from srdeploy.quality.timing import clearly_fastest, noise, take_turns

    with ExitStack() as stack:
        opened = {precision: stack.enter_context(load(path)) for precision, path in engines.items()}
        calls = {p: partial(e.run, noise(e.spec, e.shapes.opt, 1)) for p, e in opened.items()}
        times = [latency.best_ms for latency in take_turns(calls, TIMING_SECONDS).values()]
    return list(engines)[clearly_fastest(times)]
