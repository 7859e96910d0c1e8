"""DRDN, our reading: residual dense blocks on the bicubic enlargement."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, Residual, conv
from srdeploy.models.networks.dense import AllOutputs, dense_block


class DRDN(Network):
    def __init__(
        self, scale: int, width: int = 64, blocks: int = 6, layers: int = 4, growth: int = 32
    ) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(1, scale)
        self.layers = Residual(
            nn.Sequential(conv(3, 1, width), nn.ReLU(), conv(3, width, width), nn.ReLU()),
            AllOutputs(dense_block(width, layers, growth) for _ in range(blocks)),
            nn.Sequential(conv(1, blocks * width, width), nn.ReLU(), conv(3, width, 1)),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.layers(self.bicubic(low))
