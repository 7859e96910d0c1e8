"""The quality gate that every candidate engine must pass."""

from dataclasses import dataclass, replace

from srdeploy.evaluate.metrics import psnr
from srdeploy.evaluate.pairs import PHOTOS, Pair, read_pairs
from srdeploy.evaluate.validate import Budget, Case, Validation, cases, compare, output_planes
from srdeploy.exporters.reference import Reference
from srdeploy.media.frames import to_frame
from srdeploy.media.photos import mirrored_photo
from srdeploy.pipeline.candidates import Candidate
from srdeploy.pipeline.precision import FloatGraph

GATE_MACS = 1e12
"""For one pass over the gate's pictures. A heavy network is judged on their middles."""


@dataclass(frozen=True)
class Judge:
    """With the reference's outputs made once."""

    expected: list[Case]
    reference: str
    pictures: str
    budget: Budget
    macs_per_pixel: float

    @staticmethod
    def of(reference: Reference, graph: FloatGraph, calibrating: bool, budget: Budget) -> "Judge":
        scale, photos = graph.spec.scale, list(read_pairs(None, graph.spec.scale))
        held_out = graph.samples.held_out if calibrating else []
        side = max(32, int((GATE_MACS / graph.macs_per_pixel / len(photos + held_out)) ** 0.5))
        pairs = [_middle(pair, side, scale) for pair in photos + held_out]
        pictures = PHOTOS + (f" and {len(held_out)} held out from calibration" if held_out else "")
        expected = list(cases(reference.engine, pairs))
        return Judge(expected, reference.name, pictures, budget, graph.macs_per_pixel)

    def check(self, candidate: Candidate) -> Validation:
        """A large fixed size would make every small picture cost a whole frame.

        There the same runtime runs them at their own size, and must then agree with the
        candidate on one whole frame.
        """
        shapes, spec = candidate.config.shapes, candidate.config.spec
        costly = len(self.expected) * shapes.min.pixels * self.macs_per_pixel > GATE_MACS / 4
        with candidate.open() as engine:
            flexible = engine.for_small_frames() if costly and spec.halo is not None else None
            found = compare(
                flexible or engine,
                self.expected,
                self.budget,
                reference=self.reference,
                pictures=self.pictures,
                simulated=not candidate.runnable,
                with_ssim=False,
            )
            if flexible is None:
                return found
            frame = to_frame(mirrored_photo(shapes.opt), spec)
            agreement = psnr(output_planes(engine, frame), output_planes(flexible, frame))
        if agreement >= max(self.budget.min_agreement_db, min(found.agreement_db, 60) - 3):
            return found
        failure = f"at {shapes} it agrees with its own graph only to {agreement:.1f} dB"
        return replace(found, passed=False, failures=[*found.failures, failure])


def _middle(pair: Pair, side: int, scale: int) -> Pair:
    top, left = (max(0, length - side) // 2 for length in pair.low.shape[:2])
    high = pair.high[top * scale : (top + side) * scale, left * scale : (left + side) * scale]
    return Pair(pair.name, pair.low[top : top + side, left : left + side], high)
