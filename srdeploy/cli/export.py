from typing import Annotated

from typer import Option

from srdeploy.cli import options as o
from srdeploy.cli.common import print_json, remember, say
from srdeploy.spec import Io, Matrix


def export(
    model: o.Model,
    scale: o.Scale = None,
    weights: o.Weights = None,
    random_weights: o.RandomWeights = False,
    no_optimize: o.NoOptimize = False,
    io: o.IoForm = Io.FLOAT,
    matrix: o.ColorMatrix = Matrix.BT601,
    value_range: o.ValueRange = None,
    recursions: o.Recursions = None,
    residual_scale: o.ResidualScale = None,
    size: Annotated[
        str | None, Option(metavar="WxH", help="For a network whose code freezes the size.")
    ] = None,
    output: o.Output = None,
    json: o.Json = False,
) -> None:
    """Write a model as an optimised ONNX file, checked against its source."""
    from srdeploy.graph.metadata import read_description, read_graph
    from srdeploy.pipeline.export import export

    path = export(
        model,
        scale,
        output=output,
        weights=weights,
        random_weights=random_weights,
        optimize=not no_optimize,
        io=io,
        matrix=matrix,
        size=size,
        value_range=value_range,
        recursions=recursions,
        residual_scale=residual_scale,
    )
    remember("export", path)
    description = read_description(read_graph(path), path)
    assert description is not None
    spec = description.spec
    if json:
        return print_json({"onnx": path, "spec": spec, "source": description.source})
    halo = "no bounded halo" if spec.halo is None else f"halo {spec.halo}"
    say(
        f"Wrote {path}: {spec.name} x{spec.scale}, {spec.color}, {spec.io} in and out, {halo}"
        f"{'' if spec.trained else ', untrained'}."
    )
