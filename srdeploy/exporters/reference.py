"""What an export was made from, behind the engine interface."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from srdeploy.engines.base import Engine, FunctionRunner
from srdeploy.errors import SrdeployError
from srdeploy.files import sha256
from srdeploy.graph.fp16 import simulate_fp16
from srdeploy.graph.frames import around, unwrap
from srdeploy.graph.metadata import read_graph
from srdeploy.graph.probe import runner
from srdeploy.progress import log
from srdeploy.spec import Array, ModelSpec, ReferenceChoice, Source

PYTORCH = "PyTorch"


class Reference:
    def __init__(
        self, on_planes: Callable[[Array], Array], spec: ModelSpec, name: str, module: Any = None
    ) -> None:
        """`on_planes` runs float planes, and `engine` has the I/O of `spec`."""
        self.on_planes, self.name, self.module = on_planes, name, module
        self.engine = Engine(FunctionRunner(around(on_planes, spec)), spec)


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
    graph = simulate_fp16(unwrap(read_graph(export), spec))
    return Reference(runner(graph), spec, "the ONNX export")


def _module(source: Source, spec: ModelSpec) -> Reference | None:
    if not find_spec("torch"):
        return None
    from srdeploy.models.load import reload_model
    from srdeploy.models.modules import on_arrays

    if (module := reload_model(source, spec)) is None:
        return None
    return Reference(on_arrays(module), spec, PYTORCH, module)


def _original_graph(source: Source, spec: ModelSpec) -> Reference:
    from srdeploy.exporters.from_onnx import Original

    original = Original(Path(source.model))
    if sha256(original.path) != source.sha256:
        raise SrdeployError(f"{source.model} has changed since the export. Export it again.")
    spec = replace(spec, frozen_size=original.input_size(source, spec.scale))
    return Reference(original.as_reference(source, spec.scale), spec, "the original ONNX graph")
