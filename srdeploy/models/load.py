"""From whatever a user calls a model to a PyTorch module and its description."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from srdeploy.errors import SrdeployError
from srdeploy.models import architecture, create
from srdeploy.models.weights_file import read_weights
from srdeploy.spec import ModelSpec, Source

SHIPPED = Path(__file__).parent / "weights"


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    """In eval mode on the CPU; takes and returns NCHW float32 in [0, 1], low resolution in."""
    spec: ModelSpec
    source: Source


def load_model(
    model: str | Path | nn.Module,
    *,
    scale: int | None = None,
    weights: Path | None = None,
    random_weights: bool = False,
) -> LoadedModel:
    name = str(model).lower()
    color = architecture(name).color
    if scale is None:
        raise SrdeployError(f"{name} needs a scale. Add --scale, such as --scale 4.")
    module = create(name, scale).eval()
    if random_weights:
        source = Source("random", name, sha256=weights_sha256(module))
    else:
        path = weights or SHIPPED / f"{name}-x{scale}.safetensors"
        module.load_state_dict(read_weights(path)[0])
        digest = weights_sha256(module)
        source = (
            Source("checkpoint", name, str(weights.resolve()), digest)
            if weights
            else Source("shipped", name, sha256=digest)
        )
    return LoadedModel(module, ModelSpec(name, scale, color, trained=not random_weights), source)


def reload_model(source: Source, spec: ModelSpec) -> nn.Module | None:
    """The module that an export was made from, or None where nobody could supply it any more.

    That is a live module of another process, or weights that a later release has replaced.
    A user's own file that is missing or has changed is an error.
    """
    weights = Path(source.weights) if source.weights else None
    loaded = load_model(
        source.model, scale=spec.scale, weights=weights, random_weights=source.kind == "random"
    )
    return loaded.module if loaded.source.sha256 == source.sha256 else None


def weights_sha256(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
