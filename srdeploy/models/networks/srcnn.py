"""SRCNN (Dong et al., 2014): three convolutions on the bicubic enlargement."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, conv


class SRCNN(Network):
    def __init__(
        self, scale: int, width: int = 64, inner: int = 32, kernel: int = 5, channels: int = 1
    ) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(channels, scale)
        self.layers = nn.Sequential(
            conv(9, channels, width),
            nn.ReLU(),
            conv(kernel, width, inner),
            nn.ReLU(),
            conv(5, inner, channels),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.layers(self.bicubic(low))
