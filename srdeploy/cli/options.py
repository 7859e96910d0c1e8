"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srdeploy.errors import SrdeployError
from srdeploy.spec import Device, Io, Matrix, Precision, ReferenceChoice

Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Where to write the result.")]
Report = Annotated[Path | None, Option(help="Write a self-contained HTML report here.")]
EngineFile = Annotated[Path | None, Argument(help="Default: the latest built in this folder.")]
Data = Annotated[Path | None, Option(help="Test pictures. Default: photos from scikit-image.")]
Reference = Annotated[
    ReferenceChoice, Option(help="Compare with the export's source, or with the export itself.")
]

Model = Annotated[
    str, Argument(help="A built-in name, a checkpoint, an .onnx file, or file.py:Name.")
]
Scale = Annotated[
    int | None,
    Option(help="The enlargement. Default: the model's own, or 4.", rich_help_panel="Model"),
]
Weights = Annotated[
    Path | None, Option(help="Weights for a name or a class.", rich_help_panel="Model")
]
RandomWeights = Annotated[
    bool,
    Option(
        "--random-weights", help="Seeded, untrained weights, for timing.", rich_help_panel="Model"
    ),
]
ValueRange = Annotated[
    int | None,
    Option(
        help="1 or 255: white at the network's input. Default: measured.", rich_help_panel="Model"
    ),
]
Recursions = Annotated[
    int | None,
    Option(
        min=1, max=200, help="Of a DRRN checkpoint. Default: measured.", rich_help_panel="Model"
    ),
]
ResidualScale = Annotated[
    float | None, Option(help="Of an EDSR checkpoint. Default: measured.", rich_help_panel="Model")
]
NoOptimize = Annotated[
    bool, Option("--no-optimize", help="Keep the plain traced graph.", rich_help_panel="Model")
]
IoForm = Annotated[
    Io,
    Option(
        "--io",
        case_sensitive=False,
        help="What the graph takes and returns.",
        rich_help_panel="Model",
    ),
]
ColorMatrix = Annotated[
    Matrix,
    Option("--matrix", case_sensitive=False, help="Of NV12 frames.", rich_help_panel="Model"),
]

Fp32 = Annotated[bool, Option("--fp32", help="Full precision.", rich_help_panel="Precision")]
Fp16 = Annotated[
    bool,
    Option("--fp16", help="Half precision, wherever the values fit.", rich_help_panel="Precision"),
]
Int8 = Annotated[
    bool, Option("--int8", help="INT8, as far as the budget allows.", rich_help_panel="Precision")
]
MaxDrop = Annotated[
    float, Option(metavar="DB", help="The most PSNR to lose.", rich_help_panel="Precision")
]
Calib = Annotated[
    Path | None,
    Option(
        help="DIV2K, or any folder of pictures. Default: photos from scikit-image.",
        rich_help_panel="Precision",
    ),
]
CalibFrames = Annotated[
    bool,
    Option(
        "--calib-frames",
        help="The --calib pictures are low-resolution frames: do not reduce them.",
        rich_help_panel="Precision",
    ),
]
Distil = Annotated[
    bool,
    Option(
        "--distil",
        help="Spend minutes training the INT8 scales and weights.",
        rich_help_panel="Precision",
    ),
]

Backend = Annotated[str, Option(help="auto, tensorrt, openvino, onnxruntime or torch.")]
OnDevice = Annotated[
    Device | None, Option("--device", case_sensitive=False, help="Default: a GPU if one is usable.")
]
FixedSize = Annotated[
    str | None,
    Option("--size", metavar="WxH", help="One input size, which is fastest. Default: a range."),
]


def one_precision(fp32: bool, fp16: bool, int8: bool) -> Precision | None:
    given = [p for p, flag in zip(Precision, (fp32, fp16, int8), strict=True) if flag]
    if len(given) > 1:
        raise SrdeployError(f"--{given[0]} and --{given[1]} were both given. Choose one.")
    return given[0] if given else None
