"""RRDBNet, of ESRGAN and Real-ESRGAN (Wang et al., 2018 and 2021): nested dense blocks."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Network, Residual, conv
from srdeploy.models.networks.dense import Dense


def leaky(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(3, inputs, outputs), nn.LeakyReLU(0.2))


def dense_block(width: int, growth: int) -> Residual:
    dense = Dense(leaky(width + j * growth, growth) for j in range(4))
    return Residual(dense, conv(3, width + 4 * growth, width), gain=0.2)


class RRDBNet(Network):
    def __init__(
        self, scale: int, width: int = 64, blocks: int = 23, growth: int = 32, channels: int = 3
    ) -> None:
        super().__init__(scale)
        # The x2 form is the x4 network on an unshuffled input.
        self.pack = nn.PixelUnshuffle(2) if scale == 2 else nn.Identity()
        self.head = conv(3, channels * (4 if scale == 2 else 1), width)
        self.body = Residual(
            *(
                Residual(*(dense_block(width, growth) for _ in range(3)), gain=0.2)
                for _ in range(blocks)
            ),
            conv(3, width, width),
        )
        self.tail = nn.Sequential(
            *(
                nn.Sequential(nn.Upsample(None, 2), leaky(width, width))
                for _ in range(3 if scale == 8 else 2)
            ),
            leaky(width, width),
            conv(3, width, channels),
        )

    def forward(self, low: Tensor) -> Tensor:
        return self.tail(self.body(self.head(self.pack(low))))
