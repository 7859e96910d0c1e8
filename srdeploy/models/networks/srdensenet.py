"""SRDenseNet (Tong et al., 2017): dense blocks, a bottleneck, then transposed convolutions."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Network, conv, transposed
from srdeploy.models.networks.dense import Dense, dense_layers


class SRDenseNet(Network):
    def __init__(
        self,
        scale: int,
        blocks: int = 8,
        layers: int = 8,
        growth: int = 16,
        width: int = 256,
        channels: int = 1,
    ) -> None:
        super().__init__(scale)
        each = layers * growth
        self.head = nn.Sequential(conv(3, channels, each), nn.ReLU())
        self.blocks = Dense(
            nn.Sequential(
                conv(3, each * (n + 1), growth), nn.ReLU(), dense_layers(growth, layers - 1, growth)
            )
            for n in range(blocks)
        )
        self.tail = nn.Sequential(conv(1, each * (blocks + 1), width), nn.ReLU())
        for _ in range(scale.bit_length() - 1):
            self.tail.extend(nn.Sequential(transposed(3, width, width, 2), nn.ReLU()))
        self.tail.append(conv(3, width, channels))

    def forward(self, low: Tensor) -> Tensor:
        return self.tail(self.blocks(self.head(low)))
