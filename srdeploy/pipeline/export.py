"""A model to a checked ONNX file."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from srdeploy.errors import SrdeployError
from srdeploy.exporters.check import TOLERANCE
from srdeploy.exporters.finish import finish
from srdeploy.exporters.from_onnx import Original, from_onnx
from srdeploy.files import refuse_overwrite
from srdeploy.graph.frames import framed_spec, wrap
from srdeploy.graph.metadata import Description, write_graph
from srdeploy.pipeline.arguments import PathName, SizeName, choice, optional_path, optional_size
from srdeploy.spec import Io, Matrix, ModelOptions, ModelSpec, Source

if TYPE_CHECKING:
    from torch import nn

FP16_TOLERANCE = 2 / 255
"""Against an original that itself rounds to FP16."""


def export(
    model: "PathName | nn.Module",
    scale: int | None = None,
    *,
    output: PathName | None = None,
    weights: PathName | None = None,
    random_weights: bool = False,
    optimize: bool = True,
    io: str = "float",
    matrix: str = "bt601",
    size: SizeName | None = None,
    value_range: int | None = None,
    recursions: int | None = None,
    residual_scale: float | None = None,
) -> Path:
    """Export a built-in name, a checkpoint, an ONNX file, `file.py:Name` or a live module."""
    options = ModelOptions(
        scale, optional_path(weights), random_weights, value_range, recursions, residual_scale
    )
    frames, colors, path = choice(Io, io), choice(Matrix, matrix), optional_path(output)
    if isinstance(model, str) or hasattr(model, "__fspath__"):
        model = str(model)
    inputs = [options.weights]
    if isinstance(model, str):
        inputs += [Path(model), Path(model.rpartition(":")[0] or model)]
    if path is not None:
        refuse_overwrite(path, *inputs)

    if isinstance(model, str) and model.lower().endswith(".onnx"):
        original = Original(Path(model))
        graph, spec, source = from_onnx(original, options)
        reference, only_size = (
            original.as_reference(source, spec.scale),
            original.input_size(source, spec.scale),
        )
        tolerance = FP16_TOLERANCE if original.half else TOLERANCE
    else:
        from srdeploy.exporters.to_onnx import to_onnx
        from srdeploy.models.load import load_model
        from srdeploy.models.modules import on_arrays

        loaded = load_model(model, options)  # type: ignore[arg-type]
        graph, spec = to_onnx(loaded.module, loaded.spec, optional_size(size))
        source, reference, only_size, tolerance = (
            loaded.source,
            on_arrays(loaded.module),
            None,
            TOLERANCE,
        )
    graph, spec = finish(
        graph, spec, reference, rewrite=optimize, tolerance=tolerance, reference_size=only_size
    )

    spec = framed_spec(spec, frames, colors)
    if path is None:
        path = _default_path(spec, source, optimize)
        refuse_overwrite(path, *inputs)
    write_graph(wrap(graph, spec), Description(spec, source), path)
    return path


def _default_path(spec: ModelSpec, source: Source, optimized: bool) -> Path:
    """A name that tells exports apart, and that no other tool's file has."""
    origin = source.weights or (source.model if source.kind == "checkpoint" else None)
    name = re.sub(r"[^\w.-]+", "-", Path(origin).stem if origin else spec.name).strip("-.")
    parts = [name if source.kind != "onnx" else f"{name}-srdeploy"]
    parts += [] if f"x{spec.scale}" in name else [f"x{spec.scale}"]
    parts += [] if spec.trained else ["untrained"]
    parts += [] if optimized else ["plain"]
    parts += [] if spec.io is Io.FLOAT else [spec.io]
    path = Path("-".join(parts) + ".onnx")
    if path.is_file() and b"srdeploy" not in path.read_bytes():
        raise SrdeployError(f"{path} exists and is not srdeploy's. Name the output with -o.")
    return path
