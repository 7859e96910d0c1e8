from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srdeploy.cli import options as o
from srdeploy.cli.common import given_or_latest, print_json, print_table, remember, say
from srdeploy.spec import DEFAULT_MAX_DROP_DB, ReferenceChoice

MAX_LISTED_LAYERS = 12


def build_engine(
    onnx_file: Annotated[
        Path | None, Argument(help="Default: the latest export in this folder.")
    ] = None,
    fp32: o.Fp32 = False,
    fp16: o.Fp16 = False,
    int8: o.Int8 = False,
    max_drop: o.MaxDrop = DEFAULT_MAX_DROP_DB,
    calib: o.Calib = None,
    calib_frames: o.CalibFrames = False,
    distil: o.Distil = False,
    backend: o.Backend = "auto",
    device: o.OnDevice = None,
    size: o.FixedSize = None,
    max_size: Annotated[str | None, Option(metavar="WxH", help="The top of the range.")] = None,
    max_batch: Annotated[int | None, Option(help="The most frames in one call.")] = None,
    reference: o.Reference = ReferenceChoice.SOURCE,
    output: o.Output = None,
    json: o.Json = False,
) -> None:
    """Compile an export (FP32 unless told otherwise). Only an engine that passes is kept."""
    precision, onnx_file = o.one_precision(fp32, fp16, int8), given_or_latest("export", onnx_file)
    from srdeploy.engines.manifest import read_manifest
    from srdeploy.evaluate.summary import engine_lines
    from srdeploy.pipeline.build import build_engine
    from srdeploy.stored import plain

    path = build_engine(
        onnx_file,
        precision,
        output=output,
        backend=backend,
        device=device,
        size=size,
        max_size=max_size,
        max_batch=max_batch,
        calib=calib,
        calib_frames=calib_frames,
        max_drop=max_drop,
        distil=distil,
        reference=reference,
    )
    remember("engine", path)
    manifest = read_manifest(path)
    if json:
        return print_json(
            {"engine": path, **plain(manifest), "speedup_over_float": manifest.speedup_over_float}
        )
    say(f"Wrote {path}.")
    for line in engine_lines(manifest):
        say(line)
    gate = manifest.gate
    say(
        f"Gate passed{' (simulated)' if gate.simulated else ''}: {gate.drop_db:z.4f} dB lost "
        "against "
        f"{gate.reference} (budget {gate.max_drop_db:g}), on {gate.pictures}."
    )
    kept = sorted((layer for layer in manifest.layers if layer.reason), key=lambda x: -x.mac_share)
    if kept:
        rows = (
            [x.name, x.reason, x.precision.upper(), f"{x.mac_share:.1%}"]
            for x in kept[:MAX_LISTED_LAYERS]
        )
        print_table(
            [f"Not in {manifest.precision.upper()}", "Why", "Runs in", "Multiply-adds"], rows, 2
        )
    if len(kept) > MAX_LISTED_LAYERS:
        say(f"The manifest lists {len(kept) - MAX_LISTED_LAYERS} more.")
