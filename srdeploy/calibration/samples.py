"""The seeded crops to calibrate on, and the held-out pictures that judge the result."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from srdeploy.evaluate.pairs import Pair, can_be_scored, make_pair
from srdeploy.media.color import to_planes
from srdeploy.media.folders import list_data_set, list_pictures
from srdeploy.media.images import read_pixels
from srdeploy.media.patterns import patterns
from srdeploy.media.photos import CALIBRATION, photo_paths
from srdeploy.media.resize import crop_to_multiple, reduce
from srdeploy.progress import track
from srdeploy.spec import Array, ModelSpec, Size

CROPS = 64
CROP_SIDE = 48
HELD_OUT = 32
HELD_OUT_SIDE = 96
TRIED_CROPS = 8
MIN_REDUCED_SIDE = 16
SEED = 0


@dataclass(frozen=True)
class Samples:
    crops: list[Array]
    """Low-resolution batches of one, in the network's channels."""
    patterns: dict[str, Array]
    """The same for the test patterns."""
    held_out: list[Pair]
    description: str
    origins: list[tuple[str, int, int]]
    """Each crop's file, top and left."""


def collect(
    folder: Path | None, spec: ModelSpec, as_frames: bool, side: int = CROP_SIDE, count: int = CROPS
) -> Samples:
    """Pictures are reduced by the scale first, unless they already are low-resolution frames.

    At most `count + HELD_OUT` files are read, however many there are.
    """
    rng = np.random.default_rng(SEED)
    photos, own, held = photo_paths(CALIBRATION), [], []
    if folder is not None:
        high, low = list_data_set(folder, spec.scale)
        as_frames |= not high
        paths = (low if as_frames and low else high) or list_pictures(folder)
        paths = [paths[i] for i in rng.permutation(len(paths))]
        held = paths[: min(HELD_OUT, len(paths) // 3)]
        own = paths[len(held) :][:count]

    # The photos always take part, so that dark or flat pictures cannot narrow the ranges.
    shares = [(photos, count // 8 if own else count, False), (own, count, as_frames)]
    crops, origins = [], []
    for files, total, frames in shares:
        for i, path in enumerate(track(files, "Reading pictures")):
            picture = read_pixels(path)
            scale = (
                1
                if frames or min(picture.shape[:2]) < MIN_REDUCED_SIDE * spec.scale
                else spec.scale
            )
            for _ in range(i, total, len(files)):
                crop, top, left = _crop(picture, (spec.frozen_size or Size(side, side)), scale, rng)
                crops.append(_batch(reduce(crop, scale), spec))
                origins.append((path.name, top, left))
    order = rng.permutation(len(crops))

    pairs = []
    for path in held:
        crop = _typical_crop(read_pixels(path), spec.scale, rng)
        if can_be_scored(crop, spec.scale):
            pairs.append(make_pair(path.name, crop, spec.scale))
    source = f"{len(photos)} freely licensed photos from scikit-image"
    if folder is not None:
        source = (
            f"{len(own)} {'frames' if as_frames else 'pictures'} in {folder.resolve().name} and "
            f"{source}"
        )
    return Samples(
        [crops[i] for i in order],
        {name: _batch(pixels, spec) for name, pixels in patterns().items()},
        pairs,
        f"{len(crops)} crops of {source}",
        [origins[i] for i in order],
    )


def _crop(
    picture: Array, size: Size, scale: int, rng: np.random.Generator
) -> tuple[Array, int, int]:
    height, width = size.height * scale, size.width * scale
    top = int(rng.integers(max(1, picture.shape[0] - height + 1)))
    left = int(rng.integers(max(1, picture.shape[1] - width + 1)))
    return (
        crop_to_multiple(picture[top : top + height, left : left + width], scale).copy(),
        top,
        left,
    )


def _typical_crop(picture: Array, scale: int, rng: np.random.Generator) -> Array:
    """One with about the picture's own amount of detail.

    A patch of sky scores so high that an invisible error costs it far more dB than the picture.
    """
    size = Size(HELD_OUT_SIDE, HELD_OUT_SIDE)
    crops = [_crop(picture, size, scale, rng)[0] for _ in range(TRIED_CROPS)]
    detail = np.array([np.square(np.diff(crop.astype(np.float32), axis=0)).sum() for crop in crops])
    return crops[np.abs(detail - detail.mean()).argmin()]


def _batch(pixels: Array, spec: ModelSpec) -> Array:
    """Mirrored up to a size that the network takes."""
    height, width = pixels.shape[:2]
    least = Size(max(width, spec.min_side), max(height, spec.min_side))
    size = spec.frozen_size or least.rounded_up(spec.size_multiple)
    padded = np.pad(pixels, ((0, size.height), (0, size.width), (0, 0)), "symmetric")
    return to_planes(padded[: size.height, : size.width], spec.color)[None]
