"""Giving a float graph its precision: FP16 where it fits, INT8 as far as the budget allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from srdeploy.calibration.cache import cached_calibration
from srdeploy.calibration.int8 import with_noise
from srdeploy.calibration.overflow import unfit_for_fp16
from srdeploy.calibration.qdq import Calibration, quantized
from srdeploy.calibration.samples import CROP_SIDE, CROPS, Samples, collect
from srdeploy.calibration.search import Choice, Outcome, search, within
from srdeploy.engines import Target
from srdeploy.engines.manifest import LayerPrecision
from srdeploy.errors import QualityError
from srdeploy.evaluate.validate import Validation
from srdeploy.exporters.check import second_size
from srdeploy.graph.fp16 import HALF, to_fp16
from srdeploy.graph.ops import operands
from srdeploy.graph.probe import multiply_adds, tensor_shapes
from srdeploy.progress import log
from srdeploy.spec import Device, ModelSpec, Precision

CALIBRATION_MACS = 2e12
CROP_ELEMENTS = 2**28
FP16_CROPS = 16
DISTILLED_NOISE = 2.0
"""Distillation is tried on sites with this many times the noise that held without it."""


class FloatGraph:
    """A graph on float planes, with what is needed to calibrate it."""

    def __init__(
        self, model: ir.Model, spec: ModelSpec, calib: Path | None, calib_frames: bool
    ) -> None:
        self.spec, self.calib, self.calib_frames = spec, calib, calib_frames
        self.use(model)

    def use(self, model: ir.Model) -> None:
        """Take an equal graph in place of this one, keeping the samples."""
        size = second_size(self.spec)
        shapes = tensor_shapes(model, self.spec.shape(size))
        self.model, self.macs = model, multiply_adds(model, shapes)
        self.macs_per_pixel = max(1.0, sum(self.macs.values()) / size.pixels)
        self._elements_per_pixel = sum(map(math.prod, shapes.values())) / size.pixels

    @cached_property
    def samples(self) -> Samples:
        """Fewer and smaller crops for a heavy network, to bound time and memory."""
        side = min(CROP_SIDE, max(16, math.isqrt(int(CROP_ELEMENTS / self._elements_per_pixel))))
        pixels = self.spec.frozen_size.pixels if self.spec.frozen_size else side**2
        count = min(CROPS, max(16, int(CALIBRATION_MACS / (self.macs_per_pixel * pixels))))
        samples = collect(self.calib, self.spec, self.calib_frames, side, count)
        hint = "" if self.calib else " Give --calib to use your own pictures."
        log.info("Calibrating on %s.%s", samples.description, hint)
        return samples


@dataclass(frozen=True)
class Converted:
    model: ir.Model
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each of these nodes is not in the precision that was asked for."""


def as_fp16(graph: FloatGraph, model: ir.Model | None = None) -> Converted:
    model, samples = model or graph.model, graph.samples
    reasons = unfit_for_fp16(model, [*samples.crops[:FP16_CROPS], *samples.patterns.values()])
    return Converted(to_fp16(model, reasons), reasons)


def as_int8(
    graph: FloatGraph,
    measure: Callable[[ir.Model], Validation],
    target: Target,
    *,
    weight_bits: int,
    distilled: bool,
) -> Converted:
    """`measure` compiles a graph and compares it with the reference on held-out pictures."""
    samples = graph.samples
    calibration = cached_calibration(
        graph.model, samples, weight_bits, target.traits.needs_int8_outputs
    )

    def convert(calibration: Calibration, chosen: Choice) -> Converted:
        model = quantized(calibration, chosen)
        return as_fp16(graph, model) if target.device is Device.CUDA else Converted(model)

    def best(calibration: Calibration) -> Outcome:
        return search(calibration, lambda *choice: measure(convert(*choice).model))

    outcome = best(calibration)
    if distilled:
        from srdeploy.calibration.distil import distil

        noise = sum(calibration.sites[name].noise for name in outcome.chosen)
        bolder = outcome.chosen | within(calibration, DISTILLED_NOISE * noise)
        trained = best(with_noise(distil(calibration, bolder, samples, weight_bits), samples))
        outcome = max(
            outcome, trained, key=lambda o: (o.holds, o.holds * o.share, -o.validation.drop_db)
        )
        log.info(
            "Distillation %s.", "helped" if outcome is trained else "did not help, and is not used"
        )
    if not outcome.holds:
        found = outcome.validation
        raise QualityError(
            f"INT8 cannot meet a budget of {found.max_drop_db:g} dB. The best is "
            f"{found.drop_db:.4f} dB, "
            f"with only {outcome.share:.0%} of the multiply-adds in INT8: "
            f"{outcome.shortfall}. No engine was "
            "written. Raise --max-drop, try --distil, or use --fp16."
        )
    converted, sites = convert(outcome.calibration, outcome.chosen), outcome.calibration.sites
    total = sum(site.noise for site in sites.values()) or 1
    reasons = {
        name: f"it would make {sites[name].noise / total:.1%} of all the INT8 error"
        if name in sites
        else "it has too few inputs to gain, or no INT8 kernel"
        for name in graph.macs
        if name not in outcome.chosen
    }
    return Converted(converted.model, reasons | converted.reasons)


def layer_table(converted: Converted, macs: dict[str, int]) -> list[LayerPrecision]:
    """Read from the graph itself: each layer with multiply-adds, and any other kept in FP32."""
    rows, total = [], max(1, sum(macs.values()))
    for node in converted.model.graph:
        name = str(node.name)
        if name in macs or name in converted.reasons:
            makers = [getattr(value.producer(), "op_type", "") for value in operands(node)[:2]]
            floating = Precision.FP16 if node.outputs[0].dtype == HALF else Precision.FP32
            precision = Precision.INT8 if makers == ["DequantizeLinear"] * 2 else floating
            rows.append(
                LayerPrecision(
                    name, precision, macs.get(name, 0) / total, converted.reasons.get(name, "")
                )
            )
    return rows
