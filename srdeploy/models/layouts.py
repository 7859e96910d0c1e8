"""Other projects' checkpoints: which network their keys belong to, and at what sizes."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from srdeploy.errors import SrdeployError
from srdeploy.models.checkpoint import Tensors


@dataclass(frozen=True)
class Reading:
    """What a file's keys and shapes tell."""

    model: str
    layers: Sequence[str]
    """The file's name for each of the network's layers with weights, in the network's order."""
    sizes: dict[str, Any]
    scales: tuple[int, ...]
    """Those that the shapes allow."""
    unknown: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Options that are not stored, with the values in use."""
    ignored: tuple[str, ...] = ()
    all_scales_trained: bool = False


class Keys:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def shape(self, layer: str) -> tuple[int, ...]:
        if (tensor := self.tensors.get(f"{layer}.weight")) is None or tensor.ndim != 4:
            raise SrdeployError(
                f"The checkpoint lacks the convolution tensor {layer}.weight. Use a whole file."
            )
        return tuple(tensor.shape)

    def count(self, pattern: str) -> int:
        """One more than the highest index that `#` takes in `pattern`."""
        regex = re.compile(re.escape(pattern).replace(r"\#", r"(\d{1,3})") + r"\.")
        return max((int(m[1]) + 1 for key in self.tensors if (m := regex.match(key))), default=0)


def each(pattern: str, indices: int | range) -> list[str]:
    return [
        pattern.replace("#", str(i))
        for i in (range(indices) if isinstance(indices, int) else indices)
    ]


def srcnn(k: Keys, *layers: str) -> Reading:
    (width, channels, *_), (inner, _, kernel, _) = k.shape(layers[0]), k.shape(layers[1])
    sizes = {"width": width, "inner": inner, "kernel": kernel, "channels": channels}
    return Reading("srcnn", layers, sizes, (2, 3, 4, 8))


def fsrcnn(k: Keys, layers: list[str]) -> Reading:
    width, channels = k.shape(layers[0])[:2]
    sizes = {"width": width, "inner": k.shape(layers[2])[0], "channels": channels}
    return Reading("fsrcnn", layers, sizes | {"blocks": (len(layers) - 7) // 2}, (2, 3, 4))


def espcn(k: Keys, *layers: str) -> Reading:
    width, channels = k.shape(layers[0])[:2]
    sizes = {"width": width, "inner": k.shape(layers[1])[0], "channels": channels}
    return Reading("espcn", layers, sizes, (math.isqrt(k.shape(layers[2])[0] // channels),))


def vdsr(k: Keys, first: str, middle: str, last: str) -> Reading:
    sizes = {"width": k.shape(first)[0], "blocks": k.count(middle)}
    return Reading("vdsr", [first, *each(middle, k.count(middle)), last], sizes, (2, 3, 4, 8))


def drrn(k: Keys, *layers: str) -> Reading:
    sizes = {"width": k.shape(layers[0])[0]}
    return Reading("drrn", layers, sizes, (2, 3, 4, 8), {"recursions": (9, 25)})


def shuffled_scale(k: Keys, stages: list[str], last: str) -> tuple[int]:
    return (math.prod(math.isqrt(k.shape(stage)[0] // k.shape(last)[1]) for stage in stages),)


def edsr(k: Keys, head: str, block: tuple[str, str], after: str, up: str, last: str) -> Reading:
    blocks, stages = k.count(block[0]), each(up, range(0, k.count(up), 2))
    body = [name.replace("#", str(i)) for i in range(blocks) for name in block]
    layers = [head, *body, after.replace("#", str(blocks)), *stages, last]
    # EDSR-PyTorch's and super-image's files have the same keys, but not the same input range.
    unknown = {"residual_scale": (1, 0.1), "value_range": (255, 1) if head == "head.0" else (255,)}
    sizes = {"width": k.shape(head)[0], "blocks": blocks}
    scales = shuffled_scale(k, stages, last)
    return Reading("edsr", layers, sizes, scales, unknown, ("sub_mean.", "add_mean."))


def rdn(k: Keys, heads: list[str], block: str, layer: str, fuse: str, tail: list[str]) -> Reading:
    blocks, layers = k.count(block), k.count(block.replace("#", "0") + layer)
    body = [n for b in each(block, blocks) for n in (*each(b + layer, layers), b + fuse)]
    sizes = {"width": k.shape(heads[0])[0], "blocks": blocks, "layers": layers}
    sizes |= {"growth": k.shape(body[0])[0], "tail_width": k.shape(tail[-1])[1]}
    unknown = {"value_range": (255, 1) if heads[0] == "SFENet1" else (1,)}
    return Reading(
        "rdn", heads + body + tail, sizes, shuffled_scale(k, tail[2:-1], tail[-1]), unknown
    )


def srdensenet(k: Keys) -> Reading:
    blocks, layers = k.count("dense_blocks.#"), k.count("dense_blocks.0.block.#")
    body = [n for b in each("dense_blocks.#", blocks) for n in each(b + ".block.#.conv", layers)]
    stages = each("deconv.#", range(0, k.count("deconv.#"), 2))
    sizes = {
        "blocks": blocks,
        "layers": layers,
        "growth": k.shape("dense_blocks.0.block.0.conv")[0],
    }
    sizes |= {"width": k.shape("bottleneck.0")[0], "channels": k.shape("conv.conv")[1]}
    names = ["conv.conv", *body, "bottleneck.0", *stages, "reconstruction"]
    return Reading("srdensenet", names, sizes, (2 ** len(stages),))


def lapsrn(k: Keys, head: str, levels: list[list[str]], bias: bool) -> Reading:
    sizes = {"width": k.shape(head)[0], "layers": len(levels[0]) - 3, "levels": len(levels)}
    sizes |= {"kernel": k.shape(levels[0][-3])[2], "bias": bias, "image_bias": bias}
    scales = tuple(2 << level for level in range(len(levels)))
    layers = [head, *(name for level in levels for name in level)]
    return Reading("lapsrn", layers, sizes, scales, all_scales_trained=True)


def lapsrn_lornatang(k: Keys) -> Reading:
    p, layers = "laplacian_pyramid_conv", k.count("laplacian_pyramid_conv1.#.cl")
    levels = [
        [*each(f"{p}{n}.#.cl.0", layers), f"{p}{n}.{layers}", f"{p}{n + 1}", f"{p}{n + 2}"]
        for n in (1, 4, 7)
    ]
    return lapsrn(k, "conv1.0", levels, bias=True)


def lapsrn_twtygqyy(k: Keys) -> Reading:
    indices = range(0, max(1, k.count("convt_F1.0.cov_block.#")), 2)
    levels = [
        [*each(f"convt_F{n}.0.cov_block.#", indices), f"convt_I{n}", f"convt_R{n}"] for n in (1, 2)
    ]
    return lapsrn(k, "conv_input", levels, bias=False)


def compact(k: Keys) -> Reading:
    layers = each("body.#", k.count("body.#"))
    width, channels = k.shape("body.0")[:2]
    sizes = {"width": width, "blocks": (len(layers) - 3) // 2, "channels": channels}
    return Reading("compact", layers, sizes, (math.isqrt(k.shape(layers[-1])[0] // channels),))


def rrdbnet(k: Keys) -> Reading:
    blocks = each("body.#", k.count("body.#"))
    body = [f"{b}.rdb{d}.conv{c}" for b in blocks for d in (1, 2, 3) for c in range(1, 6)]
    stages = each("conv_up#", range(1, k.count("conv_up#")))
    (width, packed, *_), channels = k.shape("conv_first"), k.shape("conv_last")[0]
    sizes = {"width": width, "blocks": len(blocks), "channels": channels}
    sizes["growth"] = k.shape("body.0.rdb1.conv1")[0]
    layers = ["conv_first", *body, "conv_body", *stages, "conv_hr", "conv_last"]
    return Reading("rrdbnet", layers, sizes, (2 ** len(stages) // math.isqrt(packed // channels),))


def even(k: Keys, pattern: str) -> list[str]:
    return each(pattern, range(0, k.count(pattern), 2))


LAYOUTS: dict[str, Callable[[Keys], Reading]] = {
    # Each key is a pattern that every layer name in such a file matches.
    # yjn870
    r"conv[123]": lambda k: srcnn(k, "conv1", "conv2", "conv3"),
    r"first_part\.[02]|last_part\.0": lambda k: espcn(
        k, "first_part.0", "first_part.2", "last_part.0"
    ),
    r"first_part\.[01]|mid_part\.\d+|last_part": lambda k: fsrcnn(
        k,
        [
            *each("first_part.#", 2),
            *each("mid_part.#", 2 * len(even(k, "mid_part.#"))),
            "last_part",
        ],
    ),
    r"conv\.conv|dense_blocks\..+|bottleneck\.0|deconv\.\d|reconstruction": srdensenet,
    r"(rbs\.0\.(h0|ru\.module\.[01])|rec)\.module\.1": lambda k: drrn(
        k, "rbs.0.h0.module.1", *each("rbs.0.ru.module.#.module.1", 2), "rec.module.1"
    ),
    r"sfe[12]|rdbs\..+|gff\.[01]|upscale\.\d|output": lambda k: rdn(
        k,
        ["sfe1", "sfe2"],
        "rdbs.#",
        ".layers.#.conv",
        ".lff",
        ["gff.0", "gff.1", *even(k, "upscale.#"), "output"],
    ),
    # Lornatang
    r"features\.0|map\.0|reconstruction": lambda k: srcnn(
        k, "features.0", "map.0", "reconstruction"
    ),
    r"feature_maps\.[02]|sub_pixel\.0": lambda k: espcn(
        k, "feature_maps.0", "feature_maps.2", "sub_pixel.0"
    ),
    r"(feature_extraction|shrink|map|expand)\.\d+|deconv": lambda k: fsrcnn(
        k,
        [
            *each("feature_extraction.#", 2),
            *each("shrink.#", 2),
            *each("map.#", 2 * len(even(k, "map.#"))),
            *each("expand.#", 2),
            "deconv",
        ],
    ),
    r"conv1\.0|trunk\.\d+\.conv|conv2": lambda k: vdsr(k, "conv1.0", "trunk.#.conv", "conv2"),
    r"conv[12]\.1|trunk\.residual_unit\.[13]": lambda k: drrn(
        k, "conv1.1", "trunk.residual_unit.1", "trunk.residual_unit.3", "conv2.1"
    ),
    r"conv1\.0|laplacian_pyramid_conv.+": lapsrn_lornatang,
    # twtygqyy and jt827859032
    r"input|conv[12]|output": lambda k: drrn(k, "input", "conv1", "conv2", "output"),
    r"input|residual_layer\.\d+\.conv|output": lambda k: vdsr(
        k, "input", "residual_layer.#.conv", "output"
    ),
    r"conv_input|convt_[FIR][12].*": lapsrn_twtygqyy,
    # Real-ESRGAN and BasicSR
    r"body\.\d+": compact,
    r"conv_(first|body|up\d|hr|last)|body\.\d+\.rdb\d\.conv\d": rrdbnet,
    r"conv_(first|after_body|last)|body\.\d+\.conv[12]|upsample\.\d": lambda k: edsr(
        k,
        "conv_first",
        ("body.#.conv1", "body.#.conv2"),
        "conv_after_body",
        "upsample.#",
        "conv_last",
    ),
    # EDSR-PyTorch and super-image
    r"(sub|add)_mean|head\.0|body\.\d+(\.body\.[02])?|tail\.(0\.\d|1)": lambda k: edsr(
        k, "head.0", ("body.#.body.0", "body.#.body.2"), "body.#", "tail.0.#", "tail.1"
    ),
    r"SFENet[12]|RDBs\..+|GFF\.[01]|UPNet\.\d": lambda k: rdn(
        k,
        ["SFENet1", "SFENet2"],
        "RDBs.#",
        ".convs.#.conv.0",
        ".LFF",
        ["GFF.0", "GFF.1", *even(k, "UPNet.#")],
    ),
}


def recognise(tensors: Tensors) -> Reading | None:
    layers = {key.rpartition(".")[0] for key in tensors}
    for pattern, read in LAYOUTS.items():
        if all(re.fullmatch(pattern, layer) for layer in layers):
            return read(Keys(tensors))
    return None
