"""What works with each of spandrel's architectures: python -m benchmarks.spandrel_table

Each is a shallow variant with seeded weights, taken from a checkpoint to a picture. Every cell is
kept in --work, so a run that is stopped goes on where it was. It needs spandrel and the `rtx`
extra, and no GPU.
"""

import argparse
import multiprocessing
import resource
from functools import partial
from pathlib import Path

import srdeploy
from benchmarks.networks import markdown
from benchmarks.spandrel_variants import VARIANTS, levels_from_spandrel, write_variant
from srdeploy.artifacts.manifest import read_manifest
from srdeploy.compiler import checks
from srdeploy.compiler.build import engine_for
from srdeploy.compiler.export import sized_request, stored_export
from srdeploy.compiler.precision import conversion, noise
from srdeploy.compiler.request import BuildRequest, ExportRequest
from srdeploy.graph.metadata import describe_file
from srdeploy.spec import Precision, Size

SIZES = (Size(96, 64), Size(83, 61))
UNTRAINED = ExportRequest(random_weights=True)
TILED, TILE = Size(200, 136), 64


def spec_of(checkpoint):
    return describe_file(stored_export(checkpoint, UNTRAINED)).spec


def sizes(checkpoint, _):
    spec = spec_of(checkpoint)
    if spec.frozen_size:
        return "one at a time"
    return "any" if spec.size_multiple == 1 else f"any, padded to {spec.size_multiple}"


def levels(checkpoint, descriptor, size, tile=None):
    request = sized_request(checkpoint, UNTRAINED, size)
    with srdeploy.load(engine_for(checkpoint, request, BuildRequest(tune=False))) as engine:
        return levels_from_spandrel(partial(engine.upscale, tile=tile), descriptor, size)


def picture(checkpoint, descriptor):
    return max(levels(checkpoint, descriptor, size) for size in SIZES)


def tiling(checkpoint, descriptor):
    spec = spec_of(checkpoint)
    if spec.frozen_size:
        return "inexact"
    worst = levels(checkpoint, descriptor, TILED, max(TILE, 2 * spec.size_multiple))
    return f"{'inexact' if spec.halo is None else 'exact'}, {worst}"


def build(precision, backend, checkpoint, _):
    request = BuildRequest(precision, backend=backend, tune=False)
    manifest = read_manifest(engine_for(checkpoint, UNTRAINED, request))
    if backend == "tensorrt":
        return "builds"
    if precision is Precision.INT8:
        return f"{manifest.int8_mac_share:.0%}"
    return "passes" + "*" * (precision in manifest.spec.unsafe_precisions)


COLUMNS = {
    "Sizes": sizes,
    "Levels off": picture,
    "Tiling": tiling,
    "FP16": partial(build, Precision.FP16, "auto"),
    "INT8": partial(build, Precision.INT8, "auto"),
    "TensorRT plan": partial(build, Precision.FP32, "tensorrt"),
}


def measure(name, column, file, seconds):
    """Write a cell to `file`, with the reason for a refusal on the lines below it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    # The gate spends a fixed effort, which networks this small would turn into very long frames.
    checks.GATE_MACS = checks.STRIP_MACS = 0
    if column == "INT8":  # The same goes for calibration and the search.
        conversion.CALIBRATION_MACS = conversion.STEERING_MACS = noise.NOISE_MACS = 0
    checkpoint = file.with_name("net.pth")
    descriptor = write_variant(name, checkpoint)
    try:
        text = COLUMNS[column](str(checkpoint), descriptor)
    except srdeploy.SrdeployError as error:
        text = f"refused\n{error}"
    file.write_text(f"{text}\n", "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIANTS), help="Default: all.")
    parser.add_argument("--columns", nargs="*", default=list(COLUMNS), choices=COLUMNS)
    parser.add_argument("--seconds", type=int, default=600, help="The most CPU time for a cell.")
    parser.add_argument("--work", type=Path, default=Path("build/spandrel"))
    options = parser.parse_args()

    # A process for each cell, so that a crash or the time limit leaves only that one empty.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["benchmarks.spandrel_variants", "srdeploy.compiler.selection", "torch._dynamo"]
    )
    for column in options.columns:
        for name in options.names:
            if not (file := options.work / name / f"{column}.txt").exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                process = processes.Process(
                    target=measure, args=(name, column, file, options.seconds)
                )
                process.start()
                process.join()

    rows = [["Architecture", *COLUMNS]]
    for name in options.names:
        files = [options.work / name / f"{column}.txt" for column in COLUMNS]
        rows.append(
            [name, *(f.read_text("utf-8").split("\n")[0] if f.exists() else "" for f in files)]
        )
    print(markdown(rows, len(rows[0])))


if __name__ == "__main__":
    main()
