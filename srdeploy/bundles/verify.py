"""The gate's rules on 8-bit frames: what `srdeploy-run --verify` will find on the target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from srdeploy.bundles.formats import Format
from srdeploy.errors import SrdeployError
from srdeploy.evidence import PHOTO_KIND, Gate, KindResult
from srdeploy.media.color import LUMA_GAIN, to_float, to_luma
from srdeploy.media.frames import views
from srdeploy.quality.comparison import Difference
from srdeploy.quality.gate import Budget, ImageResult, is_flat, judge_kind, kind_failures
from srdeploy.quality.metrics import Score, psnr, scored_luma
from srdeploy.spec import Array, Color, Io


@dataclass(frozen=True)
class Frames:
    """One input with the reference's output. A test pattern has no ground truth."""

    kind: str
    input: Array
    expected: Array
    truth: Array | None


def judge(
    outputs: Iterable[tuple[Frames, Array]], form: Format, budget: Budget, inherited: Gate | None
) -> tuple[dict[str, KindResult], list[str]]:
    """Give the result for each kind of picture, and the failures of those and of the patterns."""
    kinds: dict[str, list[ImageResult]] = {}
    patterns = set()
    for frames, output in outputs:
        if frames.truth is None:
            patterns.add(frames.kind)
        if frames.truth is None or not is_flat(views(frames.truth, form.spec)[0]):
            kinds.setdefault(frames.kind, []).append(_measure(frames, output, form))
    if form.has_pictures and PHOTO_KIND not in kinds:
        raise SrdeployError(
            "Every reference picture is flat, so none can show a loss. Give some with detail."
        )
    results = {
        kind: judge_kind(images, kind, budget, True, None if kind in patterns else inherited)
        for kind, images in kinds.items()
    }
    failures = [
        why for kind, found in results.items() for why in kind_failures(found, kind, budget)
    ]
    return {kind: found for kind, found in results.items() if kind not in patterns}, failures


def _measure(frames: Frames, output: Array, form: Format) -> ImageResult:
    """Compare the stored values themselves, since converting NV12 would magnify its rounding."""
    spec, nv12 = form.spec, form.spec.io is Io.NV12
    # The gate measures a luma network in studio range, which these frames may have stretched.
    gain = LUMA_GAIN if spec.color is Color.LUMA and (not nv12 or form.full_range) else 1
    error = (output.astype(np.float64) - frames.expected) * gain
    biases = tuple(bias for view in views(error, spec) for bias in view.mean((0, 1)).tolist())
    found = Difference(psnr(error / 255, np.zeros(())), float(np.abs(error).max()), biases, 0)

    def luma(frame: Array) -> Array:
        planes = to_float(views(frame, spec)[0])
        studio = planes * (LUMA_GAIN if form.full_range else 1) if nv12 else to_luma(planes)
        return scored_luma(studio, spec.scale, grey=False)

    theirs, ours = (
        Score(0 if frames.truth is None else psnr(luma(frame), luma(frames.truth)), math.nan)
        for frame in (frames.expected, output)
    )
    return ImageResult(frames.kind, theirs, theirs, ours, theirs.psnr_db - ours.psnr_db, found)
