"""Test pictures as pairs of network input and ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from srdeploy.errors import SrdeployError
from srdeploy.evaluate.metrics import SSIM_WINDOW
from srdeploy.media.color import to_planes
from srdeploy.media.images import list_pictures, read_pixels
from srdeploy.media.resize import crop_to_multiple, reduce
from srdeploy.spec import Array, Color, Floats


@dataclass(frozen=True)
class Pair:
    """HWC integer pictures, grey or RGB."""

    name: str
    low: Array
    high: Array

    def planes(self, color: Color) -> tuple[Floats, Floats]:
        """The input and the ground truth as CHW floats in a network's channels."""
        return to_planes(self.low, color), to_planes(self.high, color)


def make_pair(name: str, picture: Array, scale: int) -> Pair:
    high = crop_to_multiple(picture, scale)
    if min(high.shape[:2]) < 2 * scale + SSIM_WINDOW:
        raise SrdeployError(
            f"{name} is {picture.shape[1]}x{picture.shape[0]}, but scoring at x{scale} needs at "
            f"least {3 * scale + SSIM_WINDOW} pixels a side. Remove it or use larger pictures."
        )
    return Pair(name, reduce(high, scale), high)


def read_pairs(folder: Path, scale: int) -> Iterator[Pair]:
    """The pairs of a test set, read one at a time."""
    for path in list_pictures(folder):
        yield make_pair(path.relative_to(folder).as_posix(), read_pixels(path), scale)
