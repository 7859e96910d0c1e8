"""Settling what a file cannot tell, by running the network on real pictures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from srdeploy.errors import SrdeployError
from srdeploy.media.color import to_planes
from srdeploy.media.images import read_pixels
from srdeploy.media.photos import CALIBRATION, photo_paths
from srdeploy.media.resize import enlarge, reduce
from srdeploy.progress import log
from srdeploy.spec import Array, Color, Size

Run = Callable[[Array], Array]
SIDE = 48
WORKING_DB = -3.0
"""A network further below bicubic than this is untrained or wrongly fed, even a perceptual one."""
CLEAR_DB = 0.3


@dataclass(frozen=True)
class Behaviour:
    """How an unknown network wants to be called."""

    color: Color
    scale: int
    needs_enlarging: bool
    """It keeps the size, so it expects the bicubic enlargement."""
    value_range: int


@cache
def _photo() -> Array:
    return read_pixels(photo_paths(CALIBRATION)[0])


def sample(color: Color, size: Size) -> Array:
    """A real picture as a batch of one."""
    photo = np.pad(_photo()[64:, 160:], ((0, size.height), (0, size.width), (0, 0)), "symmetric")
    return to_planes(photo[: size.height, : size.width], color)[None]


def gain_db(run: Run, scale: int, color: Color, size: Size | None = None) -> float:
    """How much better than bicubic the network restores a photo."""
    size = size or Size(SIDE, SIDE)
    high = sample(color, Size(size.width * scale, size.height * scale))[0].transpose(1, 2, 0)
    low = reduce(high, scale)
    result = np.nan_to_num(run(low.transpose(2, 0, 1)[None].copy())[0].transpose(1, 2, 0))
    inner = (slice(scale, -scale),) * 2
    ours, bicubic = (
        np.square(x.clip(0, 1) - high)[inner].mean() for x in (result, enlarge(low, scale))
    )
    return float(10 * np.log10(bicubic / max(ours, 1e-12)))


def observe(
    run: Run,
    name: str,
    colors: list[Color],
    scale: int | None,
    value_range: int | None,
    size: Size | None = None,
) -> Behaviour:
    """Find the channels, scale and value range of a network, given whatever the user said."""
    size = size or Size(SIDE, SIDE)
    color, measured = _first_that_runs(run, name, colors, size)
    if measured == 1 and not scale:
        raise SrdeployError(
            f"{name} keeps the size, so it expects a bicubic enlargement. Add --scale with the "
            "factor that it was trained for."
        )
    if measured != 1 and scale not in (None, measured):
        raise SrdeployError(f"{name} enlarges x{measured}, not x{scale}. Leave out --scale.")
    factor = scale or measured

    def fed(peak: int) -> Run:
        def call(low: Array) -> Array:
            if factor != measured:
                low = enlarge(low[0].transpose(1, 2, 0), factor).transpose(2, 0, 1)[None].copy()
            return run(low * np.float32(peak)) / peak

        return call

    if value_range is None:
        gains = {peak: gain_db(fed(peak), factor, color, size) for peak in (1, 255)}
        value_range = 255 if gains[255] > max(gains[1] + CLEAR_DB, WORKING_DB) else 1
        report = (
            "On a photo, %s scores %+.1f dB against bicubic with 0-1 input and %+.1f dB with 0-255"
        )
        if gains[value_range] > WORKING_DB:
            log.info(report + ", so it gets 0-%d.", name, *gains.values(), value_range)
        else:
            log.warning(
                report + ". It gets 0-1. If it is trained, it needs another --value-range, or a "
                "wrapper with the normalisation that it was trained with.",
                *(name, *gains.values()),
            )
    return Behaviour(color, factor, factor != measured, value_range)


def _first_that_runs(run: Run, name: str, colors: list[Color], size: Size) -> tuple[Color, int]:
    failure = None
    for color in colors:
        low = sample(color, size)
        try:
            shape = run(low).shape
        except Exception as error:  # The network is the user's code, and may raise anything.
            failure = failure or error
            continue
        scale = shape[-1] // size.width
        if not scale or shape != (*low.shape[:2], size.height * scale, size.width * scale):
            raise SrdeployError(
                f"{name} turns {low.shape} into {shape}, but the same channels at a whole "
                "multiple of the size are needed. Wrap it in a module that returns that."
            )
        return color, scale
    raise SrdeployError(
        f"{name} does not run on a {size} RGB or luma picture as NCHW floats ({failure}). Wrap it "
        "in a module that takes one."
    )
