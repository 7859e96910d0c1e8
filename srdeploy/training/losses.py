"""Losses, as functions of the error on the 0-1 scale."""

from torch import Tensor


def mse(error: Tensor) -> Tensor:
    """Each patch's root mean squared error, averaged.

    The root has the same optimum for a patch, and keeps busy patches from drowning the rest.
    """
    return (error.square().mean((1, 2, 3)) + 1e-8).sqrt().mean()
