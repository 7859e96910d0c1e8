"""Opening an engine."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from srdeploy.engines import Target
from srdeploy.engines.base import BuildConfig, Built, Engine, FunctionRunner, any_size
from srdeploy.engines.manifest import Manifest, read_manifest, verified_file
from srdeploy.engines.saturation import refuse_overflow
from srdeploy.errors import SrdeployError
from srdeploy.pipeline.arguments import PathName
from srdeploy.progress import log
from srdeploy.spec import Array, ModelSpec, ShapeRange


class LoadedEngine(Engine):
    """A runtime's engine. `run` takes the graph's own input, and `upscale` takes pictures."""

    def __init__(
        self,
        path: Path,
        target: Target,
        config: BuildConfig,
        built: Built,
        graph: Callable[[], Path],
    ) -> None:
        """`graph` gives the engine's graph at any size, should a frame be too small for it."""
        super().__init__(target.module.load(path, config, built), config.spec, config.shapes)
        self._target, self._config, self._graph = target, config, graph
        self._small: Engine | None = None
        self._small_lock = threading.Lock()

    def upscale(self, image: Array, tile: int | None = None) -> Array:
        """Enlarge HW or HWC uint8 or uint16 pixels of any size, tiling where that is needed."""
        from srdeploy.upscale.image import upscale_pixels

        return upscale_pixels(self, image, tile)

    def for_small_frames(self) -> Engine | None:
        least = any_size(self.spec).min
        if least == self.shapes.min:
            return None
        with self._small_lock, tempfile.TemporaryDirectory() as folder:
            if self._small is None:
                log.info("Compiling the same graph for pictures smaller than %s.", self.shapes.min)
                config = replace(
                    self._config, shapes=ShapeRange(least, self.shapes.max, self.shapes.max)
                )
                path, backend = (
                    Path(folder) / f"small{self._target.traits.suffix}",
                    self._target.module,
                )
                runner = backend.load(path, config, backend.build(self._graph(), path, config))
                self._small = Engine(runner, self.spec, config.shapes)
            return self._small

    def close(self) -> None:
        super().close()
        if self._small is not None:
            self._small.close()


def load(engine: PathName) -> LoadedEngine:
    """Open an engine that `build_engine` made. This imports no torch, unless torch runs it."""
    path = Path(engine)
    manifest = read_manifest(path)
    target = manifest.target
    if obstacle := target.obstacle():
        raise SrdeployError(f"{path} needs {target}, but {obstacle}.")
    if manifest.int8_weight_bits:
        refuse_overflow(path, manifest.int8_weight_bits, target)
    return LoadedEngine(
        path,
        target,
        manifest.config,
        manifest.built,
        lambda: verified_file(path, manifest, "graph"),
    )


def load_or_simulate(path: Path, manifest: Manifest) -> tuple[Engine, bool]:
    """The engine, or its graph on the CPU where the engine was built for a GPU that is not here."""
    if manifest.target.traits.builds_without_device and manifest.target.obstacle():
        return simulate(verified_file(path, manifest, "graph"), manifest.spec), True
    return load(path), False


def simulate(graph: Path, spec: ModelSpec) -> Engine:
    from srdeploy.graph.fp16 import simulate_fp16
    from srdeploy.graph.metadata import read_graph
    from srdeploy.graph.probe import runner

    return Engine(FunctionRunner(runner(simulate_fp16(read_graph(graph)))), spec)
