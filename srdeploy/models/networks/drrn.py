"""DRRN (Tai et al., 2017), as its PyTorch ports have it: no batch norm and no biases."""

from torch import Tensor

from srdeploy.models.networks.base import Bicubic, Network, conv


class DRRN(Network):
    def __init__(self, scale: int, width: int = 128, recursions: int = 25) -> None:
        super().__init__(scale)
        self.bicubic, self.recursions = Bicubic(1, scale), recursions
        self.head = conv(3, 1, width, bias=False)
        self.a, self.b = conv(3, width, width, bias=False), conv(3, width, width, bias=False)
        self.reconstruct = conv(3, width, 1, bias=False)

    def forward(self, low: Tensor) -> Tensor:
        # The ports' ReLUs work in place, so both of their skips carry rectified values.
        picture = self.bicubic(low).relu()
        x = skip = self.head(picture).relu()
        for _ in range(self.recursions):
            x = (skip + self.b(self.a(x).relu())).relu()
        return picture + self.reconstruct(x)
