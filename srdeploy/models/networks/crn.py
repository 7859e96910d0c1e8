"""CRN, our reading: groups of wide residual blocks, each fed by all the groups before it."""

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


class CRN(Network):
    def __init__(self, scale: int, width: int = 64, groups: int = 4, blocks: int = 4) -> None:
        super().__init__(scale)
        self.shift = MeanShift()
        self.head = conv(3, 3, width)
        self.groups = nn.ModuleList(
            Residual(*(residual_block(width, 8 * width) for _ in range(blocks)))
            for _ in range(groups)
        )
        self.cascades = nn.ModuleList(conv(1, width * (g + 2), width) for g in range(groups))
        self.tail = tail(width, scale)

    def forward(self, low: Tensor) -> Tensor:
        x = self.head(self.shift(low))
        earlier = [x]
        for group, cascade in zip(self.groups, self.cascades, strict=True):
            earlier.append(group(x))
            x = cascade(torch.cat(earlier, 1))
        return self.shift.back(self.tail(x + earlier[0]))
