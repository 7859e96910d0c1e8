"""Colour conversion between pictures and a network's channels."""

import numpy as np

from srdeploy.spec import Array, Color, Floats

BT601_LUMA = np.array([65.481, 128.553, 24.966], np.float32) / 255
LUMA_OFFSET = np.float32(16 / 255)


def to_float(pixels: Array) -> Floats:
    """Integer pixels as float32 in [0, 1]."""
    return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)


def to_luma(rgb: Floats) -> Floats:
    """BT.601 studio-range luma (..., 1) of RGB (..., 3), both on a 0-1 scale."""
    return (rgb @ BT601_LUMA + LUMA_OFFSET)[..., None]


def to_planes(pixels: Array, color: Color) -> Floats:
    """HWC grey or RGB integer pixels as the CHW float planes that a network reads.

    A grey picture's values count as luma as they stand, which is the papers' convention.
    """
    values = to_float(pixels)
    if values.shape[2] != color.channels:
        values = to_luma(values) if color is Color.LUMA else values.repeat(3, axis=2)
    return np.ascontiguousarray(values.transpose(2, 0, 1))
