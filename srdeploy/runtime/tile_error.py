"""Measuring and stating how far an inexactly tiled result is from the untiled one."""

import math
from itertools import pairwise, product

import numpy as np

from srdeploy.progress import log
from srdeploy.runtime.engine import Engine
from srdeploy.runtime.form import Form
from srdeploy.runtime.tiles import TilePlan
from srdeploy.spec import Array

PATCH_SIDE = 96


def levels_apart(a: Array, b: Array) -> float:
    """Give the largest difference that would be seen, in 8-bit levels."""
    if a.dtype.kind == "u":
        return float((np.maximum(a, b) - np.minimum(a, b)).max()) * 255 / np.iinfo(a.dtype).max
    return float(np.nan_to_num(np.abs(a.clip(0, 1) - b.clip(0, 1)).max())) * 255


def far_error(engine: Engine, source: Array, result: Array, form: Form, plan: TilePlan) -> float:
    """Estimate how far distant windows drift from the untiled result, which no seam shows.

    One window is filled with patches from all over the picture, so that it has about the whole
    picture's statistics. The middle of each patch is then compared with `result`.
    """
    spec, window, size = engine.spec, plan.window, form.size(source)
    distant = max(len(plan.rows), len(plan.columns)) > 2
    if spec.halo is not None or not distant or not window.fits_in(size):
        return 0.0
    rows = _patches(size.height, window.height, spec.size_multiple)
    grid = list(product(rows, _patches(size.width, window.width, spec.size_multiple)))
    mosaic = np.empty(form.shape(window), source.dtype)
    for (y, top, height), (x, left, width) in grid:
        patch = form.part(source, top, left, height, width)
        for target, plane in zip(form.part(mosaic, y, x, height, width), patch, strict=True):
            target[...] = plane
    output = next(form.upscale(engine, [mosaic]))

    def middle(array: Array, top: int, left: int, height: int, width: int) -> Array:
        box = top + height // 4, left + width // 4, -(-height // 2), -(-width // 2)
        return form.part(array, *(value * spec.scale for value in box))[0]

    rounding = source.dtype == np.uint8  # That can hide a level from a sample.
    return rounding + max(
        levels_apart(middle(output, y, x, height, width), middle(result, top, left, height, width))
        for (y, top, height), (x, left, width) in grid
    )


def _patches(length: int, window: int, multiple: int) -> list[tuple[int, int, int]]:
    """Give each patch's start in the window, its start in the picture and its length."""
    units = window // multiple
    count = min(units, max(2, window // PATCH_SIDE))
    edges = [units * i // count * multiple for i in range(count + 1)]
    return [
        (at, (length - end + at) * i // max(1, count - 1) // multiple * multiple, end - at)
        for i, (at, end) in enumerate(pairwise(edges))
    ]


def state_error(engine: Engine, plan: TilePlan, levels: float) -> None:
    if not plan.blend:
        log.warning(
            "This engine takes only %s, so the picture's edges differ a little.", plan.window
        )
        return
    halo = engine.spec.halo
    log.warning(
        "Tiling is inexact: this network sees %s, and runs in windows of %s. Seams are blended. "
        "In measured overlaps and samples, this picture is up to %d of 255 levels from an untiled "
        "run, and elsewhere it can be more. %s",
        "the whole picture" if halo is None else f"{halo} pixels around",
        *(plan.window, math.ceil(levels)),
        "An engine built without --size runs pictures whole where memory allows."
        if engine.shapes.fixed
        else "It runs whole without --tile, where memory and --max-size allow.",
    )
