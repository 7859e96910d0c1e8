"""The built-in networks. This table imports no torch, so listing names is instant."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from srdeploy.errors import SrdeployError
from srdeploy.spec import Color

if TYPE_CHECKING:
    from srdeploy.models.base import Network


@dataclass(frozen=True)
class Architecture:
    definition: str
    """`file:Class` within this package."""
    color: Color
    scales: tuple[int, ...] = (2, 3, 4, 8)


ARCHITECTURES = {
    "mcisir": Architecture("mcisir:MCISIR", Color.LUMA),
}


def architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise SrdeployError(
            f"There is no model called '{name}'. Choose from: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def create(name: str, scale: int, seed: int = 0, **options: Any) -> "Network":
    """The network with seeded random weights. `options` are its class's size arguments."""
    import torch

    entry = architecture(name)
    if scale not in entry.scales:
        scales = ", ".join(map(str, entry.scales))
        raise SrdeployError(f"{name} has no x{scale} form. Use --scale with one of {scales}.")
    file, cls = entry.definition.split(":")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network: Network = getattr(import_module(f"{__name__}.{file}"), cls)(scale, **options)
    return network
