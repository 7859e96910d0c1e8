"""The bicubic resize that super-resolution papers use (MATLAB's `imresize`)."""

import numpy as np

from srdeploy.spec import Array


def resize(pixels: Array, size_hw: tuple[int, int]) -> Array:
    """Resize HW or HWC pixels: antialiased cubic (a = -0.5), symmetric borders, height first.

    Integer pixels are rounded after each pass, as MATLAB does. Floats are not clamped.
    """
    for axis, length in enumerate(size_hw):
        if length != pixels.shape[axis]:
            pixels = _resize_axis(pixels, axis, length)
    return pixels


def crop_to_multiple(pixels: Array, multiple: int) -> Array:
    height, width = pixels.shape[:2]
    return pixels[: height - height % multiple, : width - width % multiple]


def reduce(pixels: Array, scale: int) -> Array:
    """The low-resolution picture for `pixels`, whose size is a multiple of `scale`."""
    return resize(pixels, (pixels.shape[0] // scale, pixels.shape[1] // scale))


def enlarge(pixels: Array, scale: int) -> Array:
    return resize(pixels, (pixels.shape[0] * scale, pixels.shape[1] * scale))


def taps(source: int, target: int) -> tuple[Array, Array]:
    """Source indices and weights for each target sample, both shaped (target, taps)."""
    step = source / target
    stretch = max(step, 1.0)
    centre = (np.arange(target) + 0.5) * step - 0.5
    index = np.floor(centre - 2 * stretch)[:, None] + 1 + np.arange(int(np.ceil(4 * stretch)))
    x = np.abs(centre[:, None] - index) / stretch
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weight = np.where(x <= 1, near, np.where(x < 2, far, 0))
    folded = index.astype(np.intp) % (2 * source)
    return np.minimum(folded, 2 * source - 1 - folded), weight / weight.sum(1, keepdims=True)


def _resize_axis(pixels: Array, axis: int, length: int) -> Array:
    index, weight = taps(pixels.shape[axis], length)
    rows = np.ascontiguousarray(np.moveaxis(pixels, axis, 0))
    integer = np.issubdtype(pixels.dtype, np.integer)
    weight = weight.astype(np.float64 if integer else pixels.dtype)
    weight = weight.reshape(*weight.shape, *[1] * (rows.ndim - 1))
    total = rows[index[:, 0]] * weight[:, 0]
    for tap in range(1, index.shape[1]):
        total += rows[index[:, tap]] * weight[:, tap]
    if integer:
        total = np.floor(total + 0.5).clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)
    return np.ascontiguousarray(np.moveaxis(total, 0, axis))
