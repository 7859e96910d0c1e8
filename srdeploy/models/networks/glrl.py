"""GLRL, our reading: local recursive blocks on the bicubic enlargement, each with a prediction."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, WeightedSum, conv


def activated(kernel: int, inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(kernel, inputs, outputs), nn.PReLU(outputs))


class LocalResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry, self.skip = activated(3, width, width), conv(1, width, width)
        self.unit = nn.Sequential(activated(3, width, width), activated(3, width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        skip = self.skip(x)
        for _ in range(3):
            x = skip + self.unit(x)
        return x


class GLRL(Network):
    def __init__(self, scale: int, width: int = 64, blocks: int = 4) -> None:
        super().__init__(scale)
        self.bicubic = Bicubic(1, scale)
        self.head = activated(3, 1, width)
        self.blocks = nn.ModuleList(LocalResidualBlock(width) for _ in range(blocks))
        self.reconstruct = conv(3, width, 1)
        self.combine = WeightedSum(blocks)

    def forward(self, low: Tensor) -> Tensor:
        return self.training_outputs(low)[-1]

    def training_outputs(self, low: Tensor) -> list[Tensor]:
        picture = self.bicubic(low)
        x, predictions = self.head(picture), []
        for block in self.blocks:
            x = block(x)
            predictions.append(self.reconstruct(x) + picture)
        return [*predictions, self.combine(predictions)]
