"""PSNR and SSIM under the protocol of the super-resolution papers."""

from dataclasses import dataclass

import numpy as np
from skimage.metrics import structural_similarity

from srdeploy.media.color import to_luma
from srdeploy.spec import Array, Floats

PROTOCOL = "BT.601 studio-range luma, output rounded to 8 bits, a border of `scale` pixels left out"
MAX_PSNR_DB = 100.0
"""What identical pictures score, so that means and JSON stay finite."""
SSIM_WINDOW = 11


@dataclass(frozen=True)
class Score:
    psnr_db: float
    ssim: float


def psnr(a: Array, b: Array) -> float:
    """Between arrays on a 0-1 scale."""
    mse = np.mean(np.square(a - b), dtype=np.float64)
    return float(-10 * np.log10(max(mse, 10 ** (-MAX_PSNR_DB / 10))))


def ssim(a: Array, b: Array) -> float:
    """Wang et al.'s SSIM between two planes on a 0-1 scale."""
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return float(structural_similarity(a, b, data_range=1.0, **options))


def displayed(planes: Floats) -> Floats:
    """What is left of a network's output in an 8-bit picture."""
    return np.round(np.nan_to_num(planes).clip(0, 1) * 255) / np.float32(255)


def scored_luma(planes: Floats, scale: int) -> Floats:
    """The part of CHW planes that `PROTOCOL` compares."""
    luma = planes[0] if len(planes) == 1 else to_luma(planes.transpose(1, 2, 0))[..., 0]
    return luma[scale:-scale, scale:-scale]


def score(output: Floats, truth: Floats, scale: int) -> Score:
    """Score CHW planes against the ground truth."""
    a, b = scored_luma(displayed(output), scale), scored_luma(truth, scale)
    return Score(psnr(a, b), ssim(a, b))
