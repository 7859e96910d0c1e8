"""What the built-in networks have in common."""

from torch import Tensor, nn


class Network(nn.Module):
    """Maps NCHW low-resolution planes in [0, 1] to planes `scale` times as large."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def training_outputs(self, low: Tensor) -> list[Tensor]:
        """The predictions that training supervises. The last one equals `forward`."""
        return [self(low)]


def conv(kernel: int, inputs: int, outputs: int) -> nn.Conv2d:
    """A convolution that keeps the size."""
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)


def transposed(kernel: int, inputs: int, outputs: int, scale: int) -> nn.ConvTranspose2d:
    """A transposed convolution that gives exactly `scale` times the size."""
    padding = (kernel - scale + 1) // 2
    return nn.ConvTranspose2d(
        inputs, outputs, kernel, scale, padding, output_padding=2 * padding - (kernel - scale)
    )
