"""RDN (Zhang et al., 2018): residual dense blocks, global fusion, then sub-pixel stages."""

from torch import Tensor

from srdeploy.models.networks.base import MeanShift, Network, tail
from srdeploy.models.networks.dense import dense_block, trunk


class RDN(Network):
    def __init__(
        self,
        scale: int,
        width: int = 64,
        blocks: int = 16,
        layers: int = 8,
        growth: int = 64,
        tail_width: int | None = None,
        value_range: float = 1,
    ) -> None:
        super().__init__(scale)
        self.shift = MeanShift(value_range, centred=False)
        self.trunk = trunk(width, (dense_block(width, layers, growth) for _ in range(blocks)))
        self.tail = tail(width, scale, inner=tail_width)

    def forward(self, low: Tensor) -> Tensor:
        return self.shift.back(self.tail(self.trunk(self.shift(low))))
