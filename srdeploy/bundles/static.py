"""An engine as a static library, which needs no runtime on the machine that runs it."""

import math
import re
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np

from srdeploy.artifacts.manifest import read_manifest, verified_file
from srdeploy.backends import BACKENDS, backend
from srdeploy.backends.library import CheckFrame, LibraryCompiler, LibraryRequest
from srdeploy.bundles.formats import Format
from srdeploy.bundles.shipped import Shipped
from srdeploy.compiler.build import stored_engine
from srdeploy.compiler.request import BuildRequest
from srdeploy.errors import SrdeployError
from srdeploy.evidence import rms_levels
from srdeploy.media.frames import to_frame
from srdeploy.progress import log
from srdeploy.quality.gate import MAX_GROWTH, ROUNDING_VARIANCE
from srdeploy.quality.kinds import SIDE, middle
from srdeploy.quality.pairs import read_pairs
from srdeploy.runtime.stitch import run_frame
from srdeploy.spec import Device, Io, ReferenceChoice, Size

DEFAULT_NAME = "srmodel"


@dataclass(frozen=True)
class StaticLibrary:
    """A library that has been asked for."""

    backend: str
    compiler: LibraryCompiler
    target: str
    name: str

    @staticmethod
    def of(target: str | None, name: str | None) -> "StaticLibrary":
        """Refuse a name or a target before the slow steps."""
        name = DEFAULT_NAME if name is None else name
        if not re.fullmatch(r"(?!srdeploy$|halide)[a-z][a-z0-9_]{1,39}", name):
            raise SrdeployError(
                f"'{name}' cannot name a C library. Give 2 to 40 small letters, digits and "
                "underscores that start with a letter, and not another library's name."
            )
        able = {n: each for n in BACKENDS if isinstance(each := backend(n), LibraryCompiler)}
        found, compiler = next(iter(able.items()))
        if why := backend(found).why_unavailable(Device.CPU):
            raise SrdeployError(f"A static library needs the {found} backend, but {why}.")
        return StaticLibrary(found, compiler, compiler.library_target(target), name)

    def engine(self, path: Path, reference: ReferenceChoice) -> Path:
        """Give the engine to compile. Another backend's is built again, through the gate."""
        manifest = read_manifest(path)
        if manifest.backend == self.backend:
            return path
        precisions = backend(self.backend).precisions[Device.CPU]
        if manifest.precision not in precisions:
            raise SrdeployError(
                f"{path} is {manifest.precision.upper()}, but a static library is "
                f"{' or '.join(precisions).upper()}. Build such an engine with --backend "
                f"{self.backend}, or leave out --static."
            )
        log.info(
            "A static library holds %s kernels, so the engine is built with those.", self.backend
        )
        request = BuildRequest(
            manifest.precision,
            manifest.gate.max_drop_db,
            backend=self.backend,
            size=manifest.shapes.opt if manifest.shapes.fixed else None,
            tune=False,
            reference=reference,
        )
        return stored_engine(verified_file(path, manifest, "graph"), request)

    def write(self, shipped: Shipped, forms: list[Format], folder: Path) -> str:
        """Write the library, with a few photos to check itself on, and give its ID."""
        spec = shipped.manifest.spec
        photos = cycle(middle(pair, SIDE, spec.scale).low for pair in read_pairs(None, spec.scale))
        frames = []
        for form in (form for form in forms if not form.bgr):
            photo = next(photos)
            size = spec.frozen_size or Size(photo.shape[1], len(photo)).rounded_up(2)
            rows, columns = np.ogrid[: size.height, : size.width]
            photo = photo[rows % len(photo), columns % photo.shape[1]]
            low = to_frame(photo, form.spec, form.full_range)
            expected = run_frame(form.reference(shipped.reference), low)
            frames.append(CheckFrame(form.spec, form.full_range, low, expected))
        # The gate's own limit for an engine that is compared with its graph.
        most = MAX_GROWTH * rms_levels(shipped.gate.agreement_db) + math.sqrt(ROUNDING_VARIANCE)
        request = LibraryRequest(replace(spec, io=Io.FLOAT), self.target, self.name, frames, most)
        return self.compiler.compile_library(shipped.path, request, folder)
