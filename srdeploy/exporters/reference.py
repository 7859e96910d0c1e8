"""What an export was made from, behind the engine interface."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from srdeploy.engines.base import Engine, FunctionRunner
from srdeploy.errors import SrdeployError
from srdeploy.files import sha256
from srdeploy.graph.fp16 import simulate_fp16
from srdeploy.graph.frames import around
from srdeploy.graph.metadata import read_graph
from srdeploy.graph.probe import runner
from srdeploy.progress import log
from srdeploy.spec import ModelSpec, ReferenceChoice, Source

PYTORCH = "PyTorch"


@dataclass(frozen=True)
class Reference:
    engine: Engine
    name: str
    module: Any = None
    """The nn.Module, where the reference is one."""


def find_reference(
    source: Source, spec: ModelSpec, export: Path, export_sha256: str, choice: ReferenceChoice
) -> Reference:
    """The source itself where it can be had. Otherwise the export, which was checked against it."""
    if choice is ReferenceChoice.SOURCE:
        try:
            found = (
                _original_graph(source, spec) if source.kind == "onnx" else _module(source, spec)
            )
        except SrdeployError as error:
            hint = "" if "--reference" in str(error) else " Or use --reference onnx."
            raise SrdeployError(f"Cannot load the reference. {error}{hint}") from error
        if found is not None:
            return found
        log.warning(
            "The PyTorch module is not available here, so %s stands in for it.", export.name
        )
    if not export.is_file() or sha256(export) != export_sha256:
        raise SrdeployError(
            f"The reference would be the export {export}, which is missing or has changed since "
            "the build. Put it back, or export and build again."
        )
    engine = Engine(FunctionRunner(runner(simulate_fp16(read_graph(export)))), spec)
    return Reference(engine, "the ONNX export")


def _module(source: Source, spec: ModelSpec) -> Reference | None:
    if not find_spec("torch"):
        return None
    from srdeploy.models.load import reload_model
    from srdeploy.models.modules import on_arrays

    if (module := reload_model(source, spec)) is None:
        return None
    return Reference(Engine(FunctionRunner(around(on_arrays(module), spec)), spec), PYTORCH, module)


def _original_graph(source: Source, spec: ModelSpec) -> Reference:
    from srdeploy.exporters.from_onnx import Original

    original = Original(Path(source.model))
    if sha256(original.path) != source.sha256:
        raise SrdeployError(f"{source.model} has changed since the export. Export it again.")
    run = around(original.as_reference(source, spec.scale), spec)
    spec = replace(spec, frozen_size=original.input_size(source, spec.scale))
    return Reference(Engine(FunctionRunner(run), spec), "the original ONNX graph")
