"""Compiling a graph for each backend and form, and timing them against each other."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from srdeploy.engines import Target
from srdeploy.engines.base import MAX_TENSOR_ELEMENTS, BuildConfig, Built, Engine, any_size
from srdeploy.engines.manifest import engine_files
from srdeploy.errors import SrdeployError
from srdeploy.evaluate.timing import noise, take_turns
from srdeploy.graph.frames import wrap
from srdeploy.graph.metadata import Description, write_graph
from srdeploy.graph.ops import apply, set_input_shape
from srdeploy.graph.rules.activations import prelu_as_arithmetic
from srdeploy.graph.rules.shuffles import channels_last_shuffle
from srdeploy.graph.rules.strips import run_in_strips
from srdeploy.pipeline.load import LoadedEngine, simulate
from srdeploy.progress import log
from srdeploy.spec import Device, ModelSpec, ShapeRange, Size

AS_EXPORTED, SHUFFLES, STRIPS = "as exported", "channels-last shuffles", "strips"
PLANNED_ELEMENTS = 2**29
PLANNED_SIZES = (Size(1920, 1080), Size(1280, 720), Size(960, 540), Size(480, 270), Size(240, 135))
MAX_WHOLE_ELEMENTS = 2**28
"""Past this, a form that strips can replace is not worth the memory to time it."""
TRIAL_SECONDS = 0.6
TRIAL_MACS = 5e10


@dataclass(frozen=True)
class Candidate:
    """An engine in a temporary folder, with its companion files."""

    path: Path
    target: Target
    config: BuildConfig
    built: Built
    form: str

    @property
    def runnable(self) -> bool:
        return self.target.obstacle() is None

    def open(self) -> Engine:
        graph = engine_files(self.path, self.target)["graph"]
        if not self.runnable:
            return simulate(graph, self.config.spec)
        return LoadedEngine(self.path, self.target, self.config, self.built, lambda: graph)


def shape_range(
    spec: ModelSpec, target: Target, size: Size | None, max_size: Size | None, max_batch: int | None
) -> ShapeRange:
    shapes = any_size(spec)
    if size and max_size:
        raise SrdeployError("--size fixes the size, so --max-size does not apply. Give one.")
    if max_batch is not None and not 1 <= max_batch <= shapes.max_batch:
        raise SrdeployError(f"--max-batch is {max_batch}, but it must be 1 to {shapes.max_batch}.")
    if (top := size or max_size) is not None:
        if not shapes.accepts(top) or top != top.rounded_up(spec.size_multiple):
            raise SrdeployError(
                f"The size is {top}, but this network takes {shapes} in steps of "
                f"{spec.size_multiple}. Choose such a size."
            )
        if top.pixels * spec.widest * (max_batch or 1) > MAX_TENSOR_ELEMENTS:
            raise SrdeployError(
                f"The size is {top}, but this network takes at most "
                f"{MAX_TENSOR_ELEMENTS // spec.widest} pixels at once. Choose a smaller one: "
                "`srdeploy upscale` tiles larger pictures."
            )
    if size:
        return ShapeRange(size, size, size, max_batch or 1)
    if target.traits.plans_for_largest_size and not shapes.fixed:
        max_batch = max_batch or 1
        fitting = (
            s for s in PLANNED_SIZES if s.pixels * spec.widest * max_batch <= PLANNED_ELEMENTS
        )
        top = top or next(fitting, Size(128, 128)).rounded_up(spec.size_multiple)
    top = top or shapes.max
    usual = shapes.opt if shapes.opt.fits_in(top) else top
    return ShapeRange(shapes.min, usual, top, max_batch or shapes.max_batch)


def compile_forms(
    core: ir.Model, description: Description, target: Target, shapes: ShapeRange, folder: Path
) -> list[Candidate]:
    """`core` is the graph on float planes, with its precision."""
    spec = description.spec
    model = wrap(core, spec)
    if not target.traits.fuses_prelu:
        apply(model, [prelu_as_arithmetic])
    forms = _forms(model, spec, target, shapes) if shapes.fixed else {AS_EXPORTED: model}
    candidates = []
    for form, graph in forms.items():
        path = Path(tempfile.mkdtemp(dir=folder)) / f"engine{target.traits.suffix}"
        config = BuildConfig(spec, description.precision, shapes, target.device)
        write_graph(model, description, engine_files(path, target)["graph"])
        write_graph(graph, description, source := path.with_name("source.onnx"))
        candidates.append(
            Candidate(path, target, config, target.module.build(source, path, config), form)
        )
        source.unlink()
    return candidates


def _forms(
    model: ir.Model, spec: ModelSpec, target: Target, shapes: ShapeRange
) -> dict[str, ir.Model]:
    """The ways to compute the graph at a fixed size that may be fastest on this target."""
    batch: int | str = "batch" if shapes.max_batch > 1 else 1
    fixed = set_input_shape(model.clone(), [batch, *spec.shape(shapes.opt)[1:]])
    forms, traits = {AS_EXPORTED: fixed}, target.traits
    if traits.slow_shuffles and apply(shuffled := fixed.clone(), [channels_last_shuffle]):
        forms[SHUFFLES] = shuffled
    if (
        target.device is Device.CPU
        and traits.runs_strips
        and run_in_strips(strips := fixed.clone())
    ):
        apply(strips, [channels_last_shuffle] if traits.slow_shuffles else [])
        too_wide = shapes.opt.pixels * spec.widest > MAX_WHOLE_ELEMENTS
        return {STRIPS: strips} | ({} if too_wide else forms)
    return forms


def compile_all(
    core: ir.Model, description: Description, ranges: dict[Target, ShapeRange], folder: Path
) -> list[Candidate]:
    """For every target that accepts the graph. It is an error only if none does."""
    candidates, refusals = [], []
    for target, shapes in ranges.items():
        try:
            candidates += compile_forms(core, description, target, shapes, folder)
        except SrdeployError as error:
            refusals.append(error)
    if not candidates:
        raise refusals[0]
    for refusal in refusals:
        log.info("One backend is left out. %s", refusal)
    return candidates


def race(candidates: Sequence[Candidate], macs_per_pixel: float) -> list[float]:
    """Each candidate's median milliseconds, at a smaller size if the network is very heavy."""
    spec, shapes = candidates[0].config.spec, candidates[0].config.shapes
    size = shapes.opt
    if not shapes.fixed and size.pixels * macs_per_pixel > TRIAL_MACS:
        side = min(
            size.height,
            size.width,
            max(32, spec.min_side, math.isqrt(int(TRIAL_MACS / macs_per_pixel))),
        )
        size = Size(side, side).rounded_up(spec.size_multiple)
    with ExitStack() as stack:
        frame = noise(spec, size)
        calls = {
            i: partial(stack.enter_context(c.open()).run, frame) for i, c in enumerate(candidates)
        }
        # A run of many seconds needs no warm-up, and is its own average.
        heavy = size.pixels * macs_per_pixel > 2 * TRIAL_MACS
        times = take_turns(calls, TRIAL_SECONDS, min_runs=1 if heavy else 5, warm_up=not heavy)
        return [latency.p50_ms for latency in times.values()]
