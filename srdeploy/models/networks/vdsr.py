"""VDSR (Kim et al., 2016): twenty convolutions predict what bicubic enlargement lacks."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, Residual, conv


class VDSR(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 18) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(1, scale)
        layers: list[nn.Module] = []
        for inputs in [1] + [width] * blocks:
            layer = conv(3, inputs, width, bias=False)
            nn.init.kaiming_normal_(layer.weight)  # The default would let the signal die out.
            layers += [layer, nn.ReLU()]
        self.layers = Residual(*layers, conv(3, width, 1, bias=False))

    def forward(self, low: Tensor) -> Tensor:
        return self.layers(self.bicubic(low))
