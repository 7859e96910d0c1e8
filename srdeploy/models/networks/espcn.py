"""ESPCN (Shi et al., 2016): three convolutions at input size, then a pixel shuffle."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Network, conv


class ESPCN(Network):
    def __init__(self, scale: int, width: int = 64, inner: int = 32, channels: int = 1) -> None:
        super().__init__(scale)
        self.layers = nn.Sequential(
            conv(5, channels, width),
            nn.Tanh(),
            conv(3, width, inner),
            nn.Tanh(),
            conv(3, inner, channels * scale**2),
            nn.PixelShuffle(scale),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.layers(low)
