"""ERN, our reading: wide residual blocks, and a multiscale path from the input around them."""

import torch
from torch import Tensor, nn

from srdeploy.models.networks.base import (
    MeanShift,
    Network,
    Residual,
    conv,
    residual_block,
    tail,
)


class ERN(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 16) -> None:
        super().__init__(scale)
        self.shift = MeanShift()
        self.head = conv(3, 3, width)
        self.body = Residual(
            *(residual_block(width, 8 * width) for _ in range(blocks)), conv(3, width, width)
        )
        self.scales = nn.ModuleList(conv(kernel, 3, width) for kernel in (3, 5, 7))
        self.fuse = conv(1, 3 * width, width)
        self.tail = tail(width, scale)

    def forward(self, low: Tensor) -> Tensor:
        x = self.shift(low)
        multiscale = self.fuse(torch.cat([layer(x).relu() for layer in self.scales], 1))
        return self.shift.back(self.tail(self.body(self.head(x)) + multiscale))
