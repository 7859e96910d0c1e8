"""The training loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from pytorch_optimizer import SOAP
from torch import Tensor

from srdeploy.errors import SrdeployError
from srdeploy.models import architecture, create
from srdeploy.models.base import Network
from srdeploy.models.weights_file import WeightsInfo, read_weights, write_weights
from srdeploy.progress import log, track
from srdeploy.training.checkpoint import read_checkpoint, write_checkpoint
from srdeploy.training.data import PatchSampler, load_pictures, validation_pair
from srdeploy.training.losses import mse


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the weights, apart from the pictures."""

    model: str
    scale: int
    steps: int = 20_000
    batch: int = 16
    patch: int = 24
    learning_rate: float = 2e-3
    seed: int = 0
    bf16: bool = False


@dataclass(frozen=True)
class TrainingResult:
    weights: Path
    steps: int
    validation_psnr_db: float
    seconds: float


def train(
    recipe: Recipe,
    data: Sequence[Path],
    output: Path,
    *,
    init: Path | None = None,
    device: str = "cpu",
    validate_every: int = 500,
) -> TrainingResult:
    """Train, keeping in `output` the weights that score best on held-out training pictures.

    The run's state is saved beside `output` at every validation, and resumed from there.
    """
    color = architecture(recipe.model).color
    network = create(recipe.model, recipe.scale, recipe.seed)
    if init is not None:
        network.load_state_dict(read_weights(init)[0])
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pictures = load_pictures(data)
    sampler = PatchSampler(pictures.training, recipe.scale, color, recipe.patch)
    pairs = [validation_pair(p, recipe.scale, color) for p in pictures.validation]
    optimizer = SOAP(
        network.parameters(),
        betas=(0.95, 0.99),
        weight_decay=0.01,
        precondition_frequency=20,
        eps=1e-12,
    )

    checkpoint = output.with_name(output.name + ".resume")
    done, best_db, seconds = 0, -math.inf, 0.0
    if checkpoint.exists():
        state = read_checkpoint(checkpoint, asdict(recipe))
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done, best_db, seconds = state["step"], state["best_db"], state["seconds"]
        log.info("Resuming %s at step %d of %d.", checkpoint, done, recipe.steps)

    started = time.monotonic() - seconds
    for step in track(range(done + 1, recipe.steps + 1), "Training"):
        low, high = (t.to(device) for t in sampler.batch(recipe.batch, (recipe.seed, step)))
        with torch.autocast(low.device.type, torch.bfloat16, enabled=recipe.bf16):
            outputs = network.training_outputs(low)
        loss = mse(outputs[-1].float() - high)
        if not loss.isfinite():
            raise SrdeployError(f"The loss diverged at step {step}. Use a lower --learning-rate.")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * _schedule(step, recipe.steps)
        optimizer.step()

        if step % validate_every == 0 or step == recipe.steps:
            psnr_db, seconds = _validate(network, pairs, device), time.monotonic() - started
            log.info("Step %d: validation PSNR %.3f dB after %.0f s.", step, psnr_db, seconds)
            if psnr_db > best_db:
                best_db = psnr_db
                notes = asdict(recipe) | {"step": step, "validation_psnr_db": round(psnr_db, 3)}
                info = WeightsInfo(recipe.model, recipe.scale, training=notes)
                write_weights(output, network.state_dict(), info)
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"step": step, "best_db": best_db, "seconds": seconds}
            write_checkpoint(checkpoint, asdict(recipe), state)
    return TrainingResult(output, recipe.steps, best_db, seconds)


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, then a straight line to zero."""
    return min(1.0, step / min(100, 0.1 * steps)) * (1 - (step - 1) / steps)


@torch.no_grad()
def _validate(network: Network, pairs: list[tuple[Tensor, Tensor]], device: str) -> float:
    network.eval()
    errors = [
        (network.training_outputs(low.to(device))[-1].clamp(0, 1).cpu() - high).square().mean()
        for low, high in pairs
    ]
    network.train()
    return float(-10 * torch.stack(errors).clamp_min(1e-10).log10().mean())
