"""The architectures that spandrel knows, if that extra is installed."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from srdeploy.errors import SrdeployError
from srdeploy.models.checkpoint import Tensors
from srdeploy.models.measure import sample
from srdeploy.models.modules import last
from srdeploy.spec import Color, Size


def from_spandrel(tensors: Tensors, path: Path) -> nn.Module:
    """spandrel gets the tensors, not the file, so that reading stays ours and runs no code."""
    unknown = f"{path} is no network that srdeploy knows (its first key is {next(iter(tensors))})."
    own_class = f"Give its class as file.py:Name with --weights {path}"
    if not find_spec("spandrel"):
        raise SrdeployError(f'{unknown} {own_class}, or run pip install ".[spandrel]" for more.')
    try:
        spandrel = import_module("spandrel")
    except (ImportError, RuntimeError) as error:
        raise SrdeployError(
            f"{unknown} spandrel is installed but does not import ({error}). Install the "
            "torchvision that matches your torch."
        ) from error
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(tensors).eval()
    except spandrel.UnsupportedModelError as error:
        raise SrdeployError(f"{unknown} Nor does spandrel. {own_class}.") from error
    except (RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise SrdeployError(
            f"{path} does not load whole in spandrel: {reason} {own_class}, or use a whole file."
        ) from error
    if descriptor.purpose == "SR" and descriptor.input_channels in (1, 3):
        low = torch.tensor(sample(Color.RGB, Size(64, 64)))[:, : descriptor.input_channels]
        with torch.no_grad():
            if torch.allclose(last(descriptor.model(low)).clamp(0, 1), descriptor(low), atol=1e-4):
                return _settled(descriptor.model)
    raise SrdeployError(
        f"{path} is {descriptor.architecture.name} for {descriptor.purpose}, but a network that "
        f"enlarges RGB or luma in one plain call is needed. {own_class}."
    )


def _settled(network: nn.Module) -> nn.Module:
    """SPAN merges its weights on every call, which crashes a trace. The first call did it."""
    for layer in network.modules():
        if hasattr(layer, "update_params"):
            vars(layer)["update_params"] = lambda: None
    return network
