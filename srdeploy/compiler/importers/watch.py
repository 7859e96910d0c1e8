"""What a network's Python code does that its graph would not show, found by watching it run."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srdeploy.compiler.importers.check import agrees, probe_sizes
from srdeploy.models.intercept import Intercepting
from srdeploy.models.measure import Run, sample
from srdeploy.spec import Array, ModelSpec, Padding, Size

PADDINGS = {"reflect": Padding.REFLECT, "replicate": Padding.EDGE}
MAX_WINDOW = 64
READS = {"__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}
LAYERS = {"conv2d", "conv_transpose2d", "linear", "matmul", "__matmul__", "bmm", "einsum"}
LARGE = Size(4096, 2304)


@torch.no_grad()
def with_own_padding(module: nn.Module, reference: Run, spec: ModelSpec) -> ModelSpec:
    """State the multiple that a network pads its input to, if padding outside gives the same.

    Tiles then start on its windows, and the graph needs to be right only at those multiples.
    """
    if spec.size_multiple > 1:
        return spec
    sizes, seen = probe_sizes(spec)[:2], []
    for size in sizes:
        low = torch.tensor(sample(spec.color, size))
        if not (found := _padding_of(module, low)):
            return spec
        seen.append(found)
    padded, padding = [size for size, _ in seen], seen[0][1]
    windows = [n for n in range(2, MAX_WINDOW + 1) if [s.rounded_up(n) for s in sizes] == padded]
    if not windows or (spec.min_side > 1 and padding is not spec.padding):
        return spec

    def outside(rules: ModelSpec, low: Array) -> Array:
        height, width = low.shape[2:]
        whole = rules.padded(Size(width, height))
        rows = padding.indices(np.arange(whole.height), height)[:, None]
        high = reference(low[..., rows, padding.indices(np.arange(whole.width), width)])
        return high[..., : height * spec.scale, : width * spec.scale]

    # Where several windows fit the probes, a size just past each tells them apart. The largest is
    # tried first, since repeating the edge up to a part of the true window changes nothing either.
    for window in reversed(windows):
        rules = replace(spec, size_multiple=window, padding=padding)
        side = padded[0].height + 1
        if agrees(lambda low, r=rules: outside(r, low), reference, spec, Size(side + window, side)):  # type: ignore[misc]
            return rules
    return spec


def _padding_of(module: nn.Module, low: Tensor) -> tuple[Size, Padding] | None:
    """Give the size that the picture is padded to, rightwards and downwards, before any layer."""
    found = []

    def see(func: Any, /, *args: Any, **options: Any) -> None:
        if func is F.pad and args[0].shape == low.shape and options.get("mode") in PADDINGS:
            left, right, top, below = (*args[1], 0, 0)[:4]
            if not left and not top:
                size = Size(low.shape[3] + right, low.shape[2] + below)
                found.append((size, PADDINGS[options["mode"]]))
        if func.__name__ in LAYERS:
            raise StopIteration

    with suppress(StopIteration), Intercepting(see):
        module(low)
    return found[0] if found else None


@torch.no_grad()
def reads_pixels(module: nn.Module, example: Tensor) -> bool:
    """Tell whether Python reads a value that comes from the picture, as in `if x.max() > 1`."""
    reads = []

    class Pixels(Tensor):
        """PyTorch gives this type to whatever is computed from one."""

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            reads.append(func.__name__ in READS)
            if func.__name__ in ("to", "type_as") and not isinstance(args[0], cls):
                return args[0]  # Only its type and device come from the picture.
            return super().__torch_function__(func, types, args, kwargs)

    _copy(module, lambda tensor: tensor)(example.as_subclass(Pixels))
    return any(reads)


@torch.no_grad()
def changes_when_large(module: nn.Module, spec: ModelSpec, size: Size) -> bool:
    """Tell whether a large picture goes through other layers than one of `size`, as in RGT.

    It runs on shapes alone. Code that cannot is left to the gate, which runs long frames.
    """

    def layers(size: Size) -> list[str]:
        called: list[Any] = []
        hollow = _copy(module, lambda tensor: tensor.to("meta"))
        with torch.device("meta"), Intercepting(lambda func, /, *_, **__: called.append(func)):
            hollow(torch.empty(spec.shape(size)))
        return [func.__name__ for func in called if func.__name__ in LAYERS]

    try:
        return layers(size) != layers(spec.padded(LARGE))
    except Exception:  # It is the user's code, and may raise anything.
        return False


def _copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy the layers but not their tensors, since code may keep what it computes in attributes."""
    loose = [v for layer in module.modules() for v in vars(layer).values() if isinstance(v, Tensor)]
    tensors = [*module.parameters(), *module.buffers(), *loose]
    return copy.deepcopy(module, {id(tensor): convert(tensor) for tensor in tensors})
