"""MemNet (Tai et al., 2017): recursive blocks whose gates read every earlier block."""

import torch
from torch import Tensor, nn

from srdeploy.models.networks.base import (
    Bicubic,
    Network,
    WeightedSum,
    conv,
)


def normalised(width: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU())


class MemoryBlock(nn.Module):
    """The two convolutions are shared between recursions; the batch norms are not."""

    def __init__(self, width: int, recursions: int, earlier: int) -> None:
        super().__init__()
        self.a, self.b = conv(3, width, width), conv(3, width, width)
        self.before_a = nn.ModuleList(normalised(width) for _ in range(recursions))
        self.before_b = nn.ModuleList(normalised(width) for _ in range(recursions))
        remembered = width * (recursions + earlier)
        self.gate = nn.Sequential(normalised(remembered), conv(1, remembered, width))

    def forward(self, earlier: list[Tensor]) -> Tensor:
        states = list(earlier)
        for before_a, before_b in zip(self.before_a, self.before_b, strict=True):
            states.append(states[-1] + self.b(before_b(self.a(before_a(states[-1])))))
        return self.gate(torch.cat(states, 1))


class MemNet(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 6, recursions: int = 6) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(1, scale)
        self.head = nn.Sequential(normalised(1), conv(3, 1, width))
        self.blocks = nn.ModuleList(MemoryBlock(width, recursions, m + 1) for m in range(blocks))
        self.norms = nn.ModuleList(normalised(width) for _ in range(blocks))
        self.reconstruct = conv(3, width, 1)
        self.combine = WeightedSum(blocks)

    def forward(self, low: Tensor) -> Tensor:
        return self.training_outputs(low)[-1]

    def training_outputs(self, low: Tensor) -> list[Tensor]:
        picture = self.bicubic(low)
        states, predictions = [self.head(picture)], []
        for block, norm in zip(self.blocks, self.norms, strict=True):
            states.append(block(states))
            predictions.append(picture + self.reconstruct(norm(states[-1])))
        return [*predictions, self.combine(predictions)]
