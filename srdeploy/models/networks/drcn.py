"""DRCN (Kim et al., 2016): one convolution applied again and again, with a prediction each time."""

from torch import Tensor, nn

from srdeploy.models.networks.base import Bicubic, Network, WeightedSum, conv


class DRCN(Network):
    def __init__(self, scale: int, width: int = 256, recursions: int = 16) -> None:
        super().__init__(scale)
        self.bicubic, self.recursions = Bicubic(1, scale), recursions
        self.embed = nn.Sequential(conv(3, 1, width), nn.ReLU(), conv(3, width, width), nn.ReLU())
        self.recur = conv(3, width, width)
        self.reconstruct = nn.Sequential(conv(3, width, width), nn.ReLU(), conv(3, width, 1))
        self.combine = WeightedSum(recursions)

    def forward(self, low: Tensor) -> Tensor:
        return self.training_outputs(low)[-1]

    def training_outputs(self, low: Tensor) -> list[Tensor]:
        picture = self.bicubic(low)
        x, predictions = self.embed(picture), []
        for _ in range(self.recursions):
            x = self.recur(x).relu()
            predictions.append(self.reconstruct(x) + picture)
        return [*predictions, self.combine(predictions)]

    def intermediate_share(self, progress: float) -> float:
        return 1 - progress
