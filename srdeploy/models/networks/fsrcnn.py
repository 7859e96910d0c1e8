"""FSRCNN (Dong et al., 2016): extract, shrink, map, expand, then a transposed convolution."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Network, conv, transposed


class FSRCNN(Network):
    def __init__(
        self, scale: int, width: int = 56, inner: int = 12, blocks: int = 4, channels: int = 1
    ) -> None:
        super().__init__(scale)
        sizes = [
            (5, channels, width),
            (1, width, inner),
            *[(3, inner, inner)] * blocks,
            (1, inner, width),
        ]
        self.layers = nn.Sequential(
            *(layer for size in sizes for layer in (conv(*size), nn.PReLU(size[2])))
        )
        # Published checkpoints need this padding. At x8 it would leave three rows without input.
        self.enlarge = (
            nn.ConvTranspose2d(width, channels, 9, scale, 4, scale - 1)
            if scale < 8
            else transposed(9, width, channels, scale)
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.enlarge(self.layers(low))
