"""Test patterns that reach the colours that ordinary photos leave out."""

import numpy as np

from srdeploy.media.resize import reduce
from srdeploy.spec import Array

SIDE = 48
SMOOTH = ("white", "black", "ramp")


def patterns() -> dict[str, Array]:
    """HWC uint8 RGB pictures at input resolution."""
    colors = np.array(list(np.ndindex(2, 2, 2)), np.uint8) * 255
    # Reduced, so that the bars have the soft edges of any low-resolution picture.
    bars = np.roll(colors[[7, 6, 3, 2, 5, 4, 1, 0]].repeat(SIDE // 2, axis=0), 2, axis=0)
    ramp = np.linspace(0, 255, SIDE).round().astype(np.uint8)
    return {
        "white": np.full((SIDE, SIDE, 3), 255, np.uint8),
        "black": np.zeros((SIDE, SIDE, 3), np.uint8),
        "saturated bars": reduce(np.tile(bars, (4 * SIDE, 1, 1)), 4),
        "ramp": np.tile(ramp[:, None], (SIDE, 1, 3)),
    }
