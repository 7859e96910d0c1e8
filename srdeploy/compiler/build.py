"""An export to an engine that has passed the quality gate, through the store."""

import os
import re
from dataclasses import replace
from pathlib import Path

from srdeploy.artifacts import store
from srdeploy.artifacts.manifest import GRAPH_ENDING, engine_files, manifest_path, parse_manifest
from srdeploy.artifacts.outputs import (
    copy_engine,
    foreign_engine_files,
    free_name,
    refuse_replacing,
    short_name,
)
from srdeploy.backends import BACKENDS, Target, choose
from srdeploy.backends.hardware import describe
from srdeploy.compiler.export import export, stored_export
from srdeploy.compiler.precision import RECIPES
from srdeploy.compiler.request import BuildRequest, ExportRequest
from srdeploy.errors import SrdeployError
from srdeploy.files import refuse_overwrite, sha256, staging_folder
from srdeploy.graph.metadata import Description, describe_export, describe_file
from srdeploy.media.div2k import fetched
from srdeploy.media.folders import list_pictures
from srdeploy.progress import log
from srdeploy.spec import Precision

ENGINE = "engine"
CPU_SETTINGS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
"""These change what the runtimes take the CPU for."""
EARLIER_BUILD = re.compile(
    rf"(-\d+x\d+)?-({'|'.join(Precision)})-({'|'.join(BACKENDS)})\b.*|(\.\w+)?\.graph$"
)


def build(onnx_file: Path, request: BuildRequest, output: Path | None, overwrite: bool) -> Path:
    """Put the engine at `output`, or under a name of its own in the current folder."""
    source = onnx_file
    if (description := describe_file(onnx_file)) is None:
        log.info("%s is another tool's file, so it is exported first.", onnx_file)
        source = export(str(onnx_file), ExportRequest(), None, False)
        description = describe_export(source)
    request, model = completed(request, description), description.source
    inputs = [onnx_file, source, *model.files]
    for target in targets_for(request) if output else ():
        assert output is not None
        for file in (*engine_files(output, target).values(), manifest_path(output)):
            refuse_overwrite(file, *inputs)
        with staging_folder(output):
            refuse_replacing([] if overwrite else foreign_engine_files(output, target, model))
    stored = stored_engine(source, request)
    target = parse_manifest(stored).target

    def usable(path: Path) -> bool:
        holds_input = engine_files(path, target)["graph"].resolve() == source.resolve()
        return not holds_input and not foreign_engine_files(path, target, model)

    if output is None:
        stem = short_name(EARLIER_BUILD.sub("", source.stem), spare=True)
        ending = "".join(
            f"-{part}" for part in (request.size, request.precision, target.name) if part
        )
        output = free_name(stem, ending + target.backend.suffix, model, usable)
    copy_engine(stored, output, source)
    return output


def engine_for(model: object, exported: ExportRequest, request: BuildRequest) -> Path:
    """Give a gated engine of a model, in the store. Nothing is written anywhere else."""
    return stored_engine(stored_export(model, exported), request)  # type: ignore[arg-type]


def stored_engine(onnx_file: Path, request: BuildRequest) -> Path:
    """Give the path in the store of an export's engine, building it unless it is there."""
    description = describe_export(onnx_file)
    request = completed(request, description)
    targets = targets_for(request)
    machine = [
        (t, t.backend.versions(), describe(t.device, t.index), t.why_unavailable()) for t in targets
    ]
    inherited = None
    if onnx_file.name.endswith(GRAPH_ENDING):  # Version 1 keeps its gate in the manifest.
        from srdeploy.quality.reference import earlier_gate

        inherited = earlier_gate(onnx_file, description)
    key = store.key(
        *("engine", sha256(onnx_file), inherited, replace(request, calib=None)),
        *(store.fingerprint(request.calib), machine, [os.environ.get(n) for n in CPU_SETTINGS]),
    )

    def make(folder: Path) -> None:
        from srdeploy.compiler.selection import compile_best

        compile_best(onnx_file, description, request, targets, folder / ENGINE)

    return store.entry(key, "engine", make) / ENGINE


def completed(request: BuildRequest, description: Description) -> BuildRequest:
    """Check a request against its graph, and fill in the precision and the pictures."""
    precision, own = request.precision or description.precision, description.precision
    in_graph = RECIPES[own].module is not None
    if in_graph and precision is not own:
        raise SrdeployError(f"The graph is already {own}. Build {precision} from the FP32 export.")
    calibrating = precision is Precision.INT8 and not in_graph
    if request.distil and not calibrating:
        raise SrdeployError(
            "--distil applies only when calibrating INT8. Leave it out, or add --int8."
        )
    if request.calib is not None:
        list_pictures(request.calib)
    elif calibrating and not request.calib_frames:
        request = replace(request, calib=fetched())
    return replace(request, precision=precision)


def targets_for(request: BuildRequest) -> list[Target]:
    return choose(request.backend, request.device, request.precision or Precision.FP32)
