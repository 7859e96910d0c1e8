"""Users' own PyTorch modules: finding them, and fitting them to the standard input and output."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srdeploy.errors import SrdeployError
from srdeploy.files import require_file
from srdeploy.models.measure import Behaviour, Run
from srdeploy.models.networks.base import Bicubic

SCALE_ARGUMENTS = ("scale", "upscale", "upscale_factor", "scale_factor")


class Adapted(nn.Module):
    """A network with its value range and its bicubic enlargement inside."""

    def __init__(self, network: nn.Module, behaviour: Behaviour) -> None:
        super().__init__()
        self.network, self.peak = network, behaviour.value_range
        bicubic = Bicubic(behaviour.color.channels, behaviour.scale)
        self.enlarge = bicubic if behaviour.needs_enlarging else nn.Identity()

    def forward(self, low: Tensor) -> Tensor:
        x = self.enlarge(low)
        return (
            last(self.network(x))
            if self.peak == 1
            else last(self.network(x * self.peak)) / self.peak
        )


def last(outputs: Any) -> Tensor:
    """Networks that return several predictions put the final one last."""
    return outputs[-1] if isinstance(outputs, (list, tuple)) else outputs


def on_arrays(module: nn.Module) -> Run:
    return torch.no_grad()(lambda batch: last(module(torch.tensor(batch))).numpy())


def weights_sha256(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def absolute(definition: str) -> str:
    """`file.py:Name` with its path made absolute. `package.module:Name` stays as it is."""
    where, _, name = definition.rpartition(":")
    return f"{Path(where).resolve()}:{name}" if where.lower().endswith(".py") else definition


def factory(definition: str, scale: int | None) -> Callable[[int], nn.Module]:
    """Import `file.py:Name` or `package.module:Name`, which runs it. The result takes a seed."""
    where, _, name = definition.rpartition(":")
    try:
        make = getattr(_import(where), name)
        takes = inspect.signature(make).parameters
    except SrdeployError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        raise SrdeployError(f"Cannot import {definition}: {error!r}. Check both names.") from error
    arguments = {argument: scale for argument in SCALE_ARGUMENTS if scale and argument in takes}

    def create(seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            try:
                module = make(**arguments)
            except Exception as error:
                raise SrdeployError(
                    f"Calling {name} failed: {error!r}. Add --scale if it needs that, or name a "
                    "function without arguments that builds the network."
                ) from error
        if not isinstance(module, nn.Module):
            raise SrdeployError(
                f"{name} gave a {type(module).__name__}. It must give an nn.Module."
            )
        return module

    return create


def _import(where: str) -> Any:
    is_file = where.lower().endswith(".py")
    # As `python file.py` and `python -m` do, so that it finds its neighbours.
    folder = str(Path(where).parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        if not is_file:
            return import_module(where)
        require_file(Path(where), "a Python file")
        spec = util.spec_from_file_location(f"srdeploy_user_{Path(where).stem}", where)
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    finally:
        sys.path.remove(folder)
