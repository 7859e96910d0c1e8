"""Exporting your own network, with RLFN (Kong et al., 2022) as the example.

From the command line, with a checkpoint from the authors' repository (bytedance/RLFN):

    srdeploy deploy exporters/rlfn.py:RLFN --scale 4 --weights rlfn_x4.pth --int8

Or from Python, as `main` does:

    python exporters/rlfn.py rlfn_x4.pth 4

The checkpoints want 0-255 input. srdeploy measures that and puts the scaling in the graph.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import srdeploy


class Gate(nn.Module):
    def __init__(self, width: int, inner: int = 16) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, inner, 1)
        self.conv_f = nn.Conv2d(inner, inner, 1)
        self.conv2 = nn.Conv2d(inner, inner, 3, stride=2)
        self.conv3 = nn.Conv2d(inner, inner, 3, padding=1)
        self.conv4 = nn.Conv2d(inner, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.conv1(x)
        coarse = self.conv3(F.max_pool2d(self.conv2(narrow), 7, 3))
        context = F.interpolate(coarse, x.shape[2:], mode="bilinear")
        return x * self.conv4(context + self.conv_f(narrow)).sigmoid()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c1_r, self.c2_r, self.c3_r = (nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.c5 = nn.Conv2d(width, width, 1)
        self.esa = Gate(width)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for layer in (self.c1_r, self.c2_r, self.c3_r):
            y = F.leaky_relu(layer(y), 0.05)
        return self.esa(self.c5(x + y))


class RLFN(nn.Module):
    def __init__(self, scale: int = 4, width: int = 52) -> None:
        super().__init__()
        self.conv_1 = nn.Conv2d(3, width, 3, padding=1)
        for number in range(1, 7):
            self.add_module(f"block_{number}", Block(width))
        self.conv_2 = nn.Conv2d(width, width, 3, padding=1)
        self.upsampler = nn.Sequential(
            nn.Conv2d(width, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale)
        )

    def forward(self, low: Tensor) -> Tensor:
        x = first = self.conv_1(low)
        for number in range(1, 7):
            x = self.get_submodule(f"block_{number}")(x)
        return self.upsampler(self.conv_2(x) + first)


def main(checkpoint: str, scale: int) -> None:
    network = RLFN(scale)
    network.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    engine = srdeploy.build_engine(srdeploy.export(network), precision="fp16")
    result = srdeploy.validate(engine)
    print(f"{engine} loses {result.drop_db:.4f} dB against {result.reference}.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
