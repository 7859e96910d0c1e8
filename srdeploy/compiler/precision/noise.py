"""What each layer costs in quality, for a search that cannot have them all in INT8."""

from dataclasses import replace

import numpy as np

from srdeploy.compiler.precision.qdq import Calibration, quantized
from srdeploy.compiler.precision.samples import Samples
from srdeploy.graph.probe import runner
from srdeploy.media.color import ycbcr_matrix
from srdeploy.progress import track
from srdeploy.spec import Array

MAX_NOISE_RUNS = 64
NOISE_MACS = 1e12
NOISE_CROPS = (2, 16)
LEAST_DETAIL = 0.2
CHROMA_WEIGHT = 0.1


def with_noise(calibration: Calibration, samples: Samples) -> Calibration:
    """Quantise one site at a time, or a few neighbours in a very deep network, and compare."""
    names = list(calibration.sites)
    groups = np.array_split(np.array(names), min(len(names), MAX_NOISE_RUNS))
    affordable = NOISE_MACS / (len(groups) * sum(calibration.macs.values()))
    crops = samples.crops[: int(np.clip(affordable, *NOISE_CROPS))]
    expected = list(map(runner(calibration.model), crops))
    # The same error costs a smooth picture more dB than a busy one, which has errors of its own.
    detail = np.array([_visible(np.diff(y, 2, axis=2)) for y in expected])
    detail = detail / (detail.mean() + 1e-30) + LEAST_DETAIL
    sites = {}
    for group in track(groups, "Weighing layers"):
        run = runner(quantized(calibration, set(group.tolist())))
        errors = [_visible(run(x) - y) for x, y in zip(crops, expected, strict=True)]
        noise = np.mean(errors / detail)
        for name in group.tolist():
            sites[name] = replace(calibration.sites[name], noise=float(noise) / len(group))
    return replace(calibration, sites=sites)


def _visible(error: Array) -> float:
    """Give the mean square of a batch of one, mostly of its luma, which PSNR scores."""
    luma = np.tensordot(ycbcr_matrix()[0], error[0], 1) if error.shape[1] == 3 else error
    return float(np.square(luma).mean() + CHROMA_WEIGHT * np.square(error).mean())
