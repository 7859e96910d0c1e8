"""MCSR, our reading: EDSR with concatenations in place of its additions."""

import torch
from torch import Tensor, nn

from srdeploy.models.networks.base import (
    MeanShift,
    Network,
    conv,
    tail,
)


class MultiConnectedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.a, self.b, self.fuse = (
            conv(3, width, width),
            conv(3, width, width),
            conv(1, 3 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        a = self.a(x).relu()
        return self.fuse(torch.cat([x, a, self.b(a)], 1))


class MCSR(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 16) -> None:
        super().__init__(scale)
        self.shift = MeanShift()
        self.head = conv(3, 3, width)
        self.blocks = nn.Sequential(*(MultiConnectedBlock(width) for _ in range(blocks)))
        self.fuse = conv(1, 2 * width, width)
        self.tail = tail(width, scale)

    def forward(self, low: Tensor) -> Tensor:
        head = self.head(self.shift(low))
        return self.shift.back(self.tail(self.fuse(torch.cat([head, self.blocks(head)], 1))))
