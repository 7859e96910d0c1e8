"""Real-ESRGAN's Compact network (Wang et al., 2021): a plain stack over the repeated input."""

import torch.nn.functional as F
from torch import Tensor, nn

from srdeploy.models.networks.base import Network, conv


class Compact(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 16, channels: int = 3) -> None:
        super().__init__(scale)
        self.body = nn.Sequential(
            *(
                layer
                for inputs in [channels] + [width] * blocks
                for layer in (conv(3, inputs, width), nn.PReLU(width))
            ),
            conv(3, width, channels * scale**2),
            nn.PixelShuffle(scale),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.body(low) + F.interpolate(low, scale_factor=self.scale)
