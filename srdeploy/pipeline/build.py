"""An ONNX file to an engine that has passed the quality gate."""

import os
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from srdeploy.calibration.qdq import weight_bits
from srdeploy.engines import Target, choose
from srdeploy.engines.hardware import describe
from srdeploy.engines.manifest import (
    Gate,
    Manifest,
    Trial,
    engine_files,
    manifest_path,
    write_manifest,
)
from srdeploy.engines.saturation import int8_weight_bits, refuse_overflow
from srdeploy.errors import QualityError, SrdeployError
from srdeploy.evaluate.validate import Budget, Validation
from srdeploy.exporters.reference import find_reference
from srdeploy.files import refuse_overwrite, sha256, staging_folder
from srdeploy.graph.frames import unwrap
from srdeploy.graph.metadata import Description, read_description, read_graph
from srdeploy.graph.optimize import for_int8
from srdeploy.media.folders import list_pictures
from srdeploy.pipeline.arguments import PathName, SizeName, choice, optional_path, optional_size
from srdeploy.pipeline.candidates import Candidate, compile_all, compile_forms, race, shape_range
from srdeploy.pipeline.gate import Judge
from srdeploy.pipeline.precision import Converted, FloatGraph, as_fp16, as_int8, layer_table
from srdeploy.progress import log
from srdeploy.spec import DEFAULT_MAX_DROP_DB, Device, Io, Precision, ReferenceChoice, ShapeRange


def build_engine(
    onnx_file: PathName,
    precision: str | None = None,
    *,
    output: PathName | None = None,
    backend: str = "auto",
    device: str | None = None,
    size: SizeName | None = None,
    max_size: SizeName | None = None,
    max_batch: int | None = None,
    calib: PathName | None = None,
    calib_frames: bool = False,
    max_drop: float = DEFAULT_MAX_DROP_DB,
    distil: bool = False,
    reference: str = "source",
) -> Path:
    """Build, time the candidates, and write the fastest that passes. Else raise `QualityError`.

    Without a `precision`, the engine has the graph's own, which for an export is FP32.
    """
    export, budget, pictures = Path(onnx_file), Budget(max_drop), optional_path(calib)
    if pictures is not None:
        list_pictures(pictures)
    export, model, description = _read_export(export)
    spec, wanted = description.spec, choice(Precision, precision or description.precision)
    prepared = description.precision is not Precision.FP32
    if prepared and wanted is not description.precision:
        raise SrdeployError(
            f"{export} is already {description.precision}. Build {wanted} from the FP32 export."
        )
    if distil and (prepared or wanted is not Precision.INT8):
        raise SrdeployError(
            "--distil applies only when calibrating INT8. Leave it out, or add --int8."
        )
    targets = choose(backend, None if device is None else choice(Device, device), wanted)
    sizes = optional_size(size), optional_size(max_size), max_batch
    ranges = {target: shape_range(spec, target, *sizes) for target in targets}
    outputs = {
        target: _output_path(optional_path(output), export, wanted, target, sizes[0])
        for target in targets
    }
    for target, path in outputs.items():
        for file in (*engine_files(path, target).values(), manifest_path(path)):
            refuse_overwrite(file, Path(onnx_file), export, *description.source.files)

    # A graph that has its precision has passed the gate, so only its compilation is in question.
    against = ReferenceChoice.ONNX if prepared else choice(ReferenceChoice, reference)
    graph = FloatGraph(unwrap(model, spec), replace(spec, io=Io.FLOAT), pictures, calib_frames)
    calibrating = wanted is not Precision.FP32 and not prepared
    judge = Judge.of(
        find_reference(description.source, spec, export, sha256(export), against),
        graph,
        calibrating,
        budget,
    )
    description = replace(description, precision=wanted)
    bits = min(map(int8_weight_bits, targets)) if wanted is Precision.INT8 else None
    if bits and prepared:
        bits = weight_bits(model)
        for target in targets:
            refuse_overflow(export, bits, target)

    with staging_folder(outputs[targets[0]]) as folder:

        def measure(model: ir.Model) -> Validation:
            shapes = shape_range(spec, targets[0], None, None, None)
            return judge.check(compile_forms(model, description, targets[0], shapes, folder)[0])

        converted, rivals = Converted(graph.model), []
        if calibrating and bits:
            rivals = _float_rivals(graph, description, ranges, folder)
            graph.use(for_int8(graph.model))
            converted = as_int8(graph, measure, targets[0], weight_bits=bits, distilled=distil)
        elif calibrating:
            converted = as_fp16(graph)
        candidates = compile_all(converted.model, description, ranges, folder)
        winner, validation, trials = _select(candidates, rivals, graph, judge)

        path, layers = outputs[winner.target], layer_table(converted, graph.macs)
        drafts = engine_files(winner.path, winner.target)
        manifest = Manifest(
            spec=spec,
            source=description.source,
            backend=winner.target.backend,
            device=winner.target.device,
            hardware=describe(winner.target.device),
            built=winner.built,
            precision=wanted,
            shapes=winner.config.shapes,
            sha256={role: sha256(draft) for role, draft in drafts.items()},
            export_path=os.path.relpath(export.resolve(), path.resolve().parent),
            export_sha256=sha256(export),
            gate=Gate(
                *(budget.max_drop_db, validation.drop_db, validation.agreement_db),
                *(validation.pictures, validation.reference, validation.simulated),
            ),
            int8_mac_share=min(
                1.0, sum(row.mac_share for row in layers if row.precision is Precision.INT8)
            ),
            int8_weight_bits=bits,
            calibration=graph.samples.description if calibrating else None,
            layers=layers,
            trials=trials,
        )
        write_manifest(winner.path, manifest)
        # The manifest goes last: until it does, the hashes mark the files as unfinished.
        for role, file in engine_files(path, winner.target).items():
            drafts[role].replace(file)
        manifest_path(winner.path).replace(manifest_path(path))
    return path


def _read_export(path: Path) -> tuple[Path, ir.Model, Description]:
    model = read_graph(path)
    if (description := read_description(model, path)) is not None:
        return path, model, description
    from srdeploy.pipeline.export import export

    log.info("%s is another tool's file, so it is exported first.", path)
    return _read_export(export(path))


def _output_path(
    output: Path | None, export: Path, precision: Precision, target: Target, size: object
) -> Path:
    name = "-".join(map(str, [export.stem, *([size] if size else []), precision, target.backend]))
    return output or Path(name + target.traits.suffix)


def _float_rivals(
    graph: FloatGraph, description: Description, ranges: dict[Target, ShapeRange], folder: Path
) -> list[Candidate]:
    """The same runtime without INT8: in FP16 on a GPU, and in FP32 on a CPU."""
    target, shapes = next(iter(ranges.items()))
    if target.obstacle():
        return []
    ranges = {target: shapes}
    if target.device is Device.CUDA:
        return compile_all(
            as_fp16(graph).model, replace(description, precision=Precision.FP16), ranges, folder
        )
    return compile_all(graph.model, replace(description, precision=Precision.FP32), ranges, folder)


def _select(
    candidates: list[Candidate], rivals: list[Candidate], graph: FloatGraph, judge: Judge
) -> tuple[Candidate, Validation, list[Trial]]:
    """The fastest candidate that passes."""
    everyone = candidates + rivals
    times = race(everyone, graph.macs_per_pixel) if len(everyone) > 1 else []
    failures = []
    for index in sorted(range(len(candidates)), key=lambda i: times[i] if times else 0):
        winner, validation = candidates[index], judge.check(candidates[index])
        if validation.passed:
            trials = [
                Trial(c.target.backend, c.config.precision, c.form, ms, c is winner)
                for c, ms in zip(everyone, times, strict=False)
            ]
            return winner, validation, trials
        failures.append(f"On {winner.target}, {'; '.join(validation.failures)}.")
    raise QualityError(
        "The engine failed the quality gate, so none was written. "
        f"{' '.join(dict.fromkeys(failures))} "
        "Use a higher precision, or raise --max-drop."
    )
