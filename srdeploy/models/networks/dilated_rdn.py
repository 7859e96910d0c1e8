"""Dilated-RDN, our reading: RDN's trunk with dilated layers, on the bicubic enlargement.

PReLU stands in for the learnable activation that the review leaves undefined.
"""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, Residual, conv
from srdeploy.models.networks.dense import Dense, trunk


def dilated_block(width: int, layers: int, growth: int) -> Residual:
    # One fixed dilation would split the picture into lattices that never mix.
    dense = Dense(
        nn.Sequential(conv(3, width + j * growth, growth, dilation=2 + j % 2), nn.PReLU(growth))
        for j in range(layers)
    )
    return Residual(dense, conv(1, width + layers * growth, width))


class DilatedRDN(Network):
    def __init__(
        self, scale: int, width: int = 64, blocks: int = 8, layers: int = 6, growth: int = 32
    ) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(3, scale)
        self.layers = Residual(
            trunk(width, (dilated_block(width, layers, growth) for _ in range(blocks))),
            conv(3, width, 3),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.layers(self.bicubic(low))
