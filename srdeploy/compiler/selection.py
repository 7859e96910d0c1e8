"""Choosing an engine: convert the graph, compile its candidates, keep the fastest that passes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import onnx_ir as ir

from srdeploy.artifacts.manifest import Manifest, Trial, engine_files, write_manifest
from srdeploy.artifacts.store import work_folder
from srdeploy.backends import Target, choose
from srdeploy.backends.hardware import describe
from srdeploy.compiler.checks import QualityGate, miscompilation
from srdeploy.compiler.precision import RECIPES
from srdeploy.compiler.precision.conversion import Conversion, Converted, FloatGraph, layer_table
from srdeploy.compiler.precision.fp16 import where_it_fits
from srdeploy.compiler.request import BuildRequest
from srdeploy.compiler.tuning import Candidate, compile_forms, configure, time_candidates
from srdeploy.errors import MiscompilationError, QualityError, SrdeployError
from srdeploy.files import sha256
from srdeploy.graph.frames import unwrap
from srdeploy.graph.int8 import weight_bits
from srdeploy.graph.metadata import Description, read_graph, write_graph
from srdeploy.progress import log
from srdeploy.quality.gate import Budget, Validation
from srdeploy.quality.reference import Reference, earlier_gate, find_reference, source_reference
from srdeploy.quality.validate import restoration_failures
from srdeploy.runtime.engine import Engine
from srdeploy.runtime.load import refuse_overflow
from srdeploy.spec import DEFAULT_MAX_DROP_DB, Device, Io, ModelSpec, Precision, ReferenceChoice

TIE = 1.05
"""A candidate must be this much faster to beat one that is listed before it."""


@dataclass(frozen=True)
class Selected:
    candidate: Candidate
    converted: Converted
    validation: Validation
    trials: list[Trial]


def compile_best(
    export: Path,
    description: Description,
    request: BuildRequest,
    targets: list[Target],
    output: Path,
) -> None:
    """Write the fastest engine that passes at `output`, or raise `QualityError`."""
    with work_folder() as folder:
        selection = Selection(export, description, request, targets, Path(folder))
        selection.write(selection.best(), output)


def _proven_spec(description: Description, reference: Reference) -> ModelSpec:
    """Refuse a network that does not restore photos.

    Version 1 exports were never asked to, and must still build, so theirs is called untrained.
    """
    for failure in restoration_failures(reference, description.spec):
        if description.format_version > 1:
            raise QualityError(f"No engine was written: {failure}.")
        log.warning("The engine is labelled untrained: %s.", failure)
        return replace(description.spec, trained=False)
    return description.spec


class Selection:
    """One build's graph, gate and scratch folder."""

    def __init__(
        self,
        export: Path,
        description: Description,
        request: BuildRequest,
        targets: list[Target],
        folder: Path,
    ) -> None:
        self._precision = request.precision or description.precision
        self._export, self._request, self._folder = export, request, folder
        self._recipe = RECIPES[self._precision]
        self._converting = RECIPES[description.precision].module is None
        for target in targets:  # A size that cannot be is refused before the slow steps.
            configure(description.spec, self._precision, target, request)
        if self._precision in description.spec.unsafe_precisions:
            log.warning(
                "This architecture is not known to be safe in %s, so only the gate vouches for it.",
                self._precision.upper(),
            )
        earlier = earlier_gate(export, description)
        reference = self._reference(description, known_loss=earlier is not None)
        spec = _proven_spec(description, reference)
        self._description = replace(description, spec=spec, precision=self._precision, gate=None)
        self._targets = targets
        core, planes = unwrap(read_graph(export), spec), replace(spec, io=Io.FLOAT)
        self._graph = FloatGraph(core, planes, self._precision, request.calib, request.calib_frames)
        inherited = earlier.max_drop_db if earlier else DEFAULT_MAX_DROP_DB
        self._budget = Budget(inherited if request.max_drop is None else request.max_drop)
        self._bits = None
        if self._precision is Precision.INT8 and not self._converting:
            self._bits = weight_bits(core)
            refuse_overflow(export, self._bits, targets[0])
        held_out = self._graph.samples.judging if request.calib and self._converting else []
        self._gate = QualityGate(spec, reference, self._graph, held_out, self._budget)

    def best(self) -> Selected:
        """Try the targets in groups that can share one graph, until a runtime gets it right."""

        def int8_format(target: Target) -> object:
            return self._precision is Precision.INT8 and target.backend.int8_format(target.device)

        *groups, last = (list(group) for _, group in groupby(self._targets, int8_format))
        for group in groups:
            try:
                return self._best_of(group)
            except MiscompilationError as error:
                log.info("One backend is left out. %s", error)
        return self._best_of(last)

    def write(self, selected: Selected, output: Path) -> None:
        winner, evidence = selected.candidate, selected.validation.evidence
        target, config, converted = winner.target, winner.config, selected.converted
        files = engine_files(output, target)
        for role, draft in target.backend.files(winner.path).items():
            draft.replace(files[role])
        write_graph(winner.graph, replace(self._description, gate=evidence), files["graph"])
        plain = Precision.FP32 if self._recipe.module else self._precision
        layers = layer_table(converted, self._graph.macs, plain)
        in_int8 = sum(row.mac_share for row in layers if row.precision is Precision.INT8)
        manifest = Manifest(
            spec=config.spec,
            source=self._description.source,
            backend=target.name,
            device=target.device,
            hardware=describe(target.device, target.index),
            built=winner.built,
            precision=self._precision,
            shapes=config.shapes,
            sha256={role: sha256(file) for role, file in files.items()},
            export_path=str(self._export.resolve()),
            export_sha256=sha256(self._export),
            gate=evidence,
            int8_mac_share=min(1.0, in_int8),
            int8_weight_bits=converted.weight_bits,
            calibration=converted.calibration,
            layers=layers,
            trials=selected.trials,
            form=winner.form,
            device_index=target.index,
            threads=config.threads,
        )
        write_manifest(output, manifest)

    def _reference(self, description: Description, known_loss: bool) -> Reference:
        """Compare a graph that has its precision with itself, on top of what it had lost."""
        source, spec, export = description.source, description.spec, self._export
        against = self._request.reference if self._converting else ReferenceChoice.ONNX
        if not self._converting and not known_loss:
            if found := source_reference(source, spec, export):
                return found
            log.warning(
                "%s does not record what it lost against the model, nor is that here.", export
            )
        return find_reference(source, spec, export, sha256(export), against)

    def _best_of(self, targets: list[Target]) -> Selected:
        baselines = self._baselines(targets[0])
        for converted in self._conversions(targets[0]):
            failures = []
            for candidate, trials in self._in_order(converted.model, targets, baselines):
                validation = self._gate.check(candidate)
                if validation.passed:
                    return Selected(candidate, converted, validation, trials)
                failures.append(f"With {candidate.target}, {'; '.join(validation.failures)}.")
                log.info("The gate refuses a candidate. %s", failures[-1])
        raise QualityError(
            f"The engine failed the quality gate, so none was written. "
            f"{' '.join(dict.fromkeys(failures))} Use a higher precision, or raise --max-drop."
        )

    def _conversions(self, target: Target) -> Iterable[Converted]:
        if not self._converting:
            return [Converted(self._graph.model, weight_bits=self._bits)]
        budget, distil = self._budget, self._request.distil
        quickly = partial(self._compile_quickly, target)
        return self._recipe.convert(Conversion(self._graph, target, budget, distil, quickly))

    def _compile_quickly(self, target: Target, model: ir.Model) -> Engine:
        """Build for a search, which must never take a runtime's fault for rounding."""
        graph, request = (
            self._graph,
            replace(self._request, size=None, max_size=None, max_batch=None),
        )
        config = replace(configure(graph.spec, self._precision, target, request), quick=True)
        description = replace(self._description, spec=graph.spec)
        candidate = compile_forms(model, description, target, config, self._folder, False)[0]
        engine, low = candidate.open(), graph.samples.steering[0].low[:48, :48]
        for failure in miscompilation(engine, candidate, graph.engine, low):
            engine.close()
            raise MiscompilationError(f"With {target}, {failure}. Use another --backend.")
        return engine

    def _in_order(
        self, model: ir.Model, targets: list[Target], baselines: list[Candidate]
    ) -> Iterator[tuple[Candidate, list[Trial]]]:
        """Yield the candidates, fastest first, each with the trials that would record its win."""
        compiled = self._compile(model, self._description, targets, self._request.tune)
        if not self._request.tune:
            yield from ((candidate, []) for candidate in compiled)
            return
        candidates = list(compiled)
        everyone = candidates + baselines
        if len(everyone) == 1 or not all(candidate.runnable for candidate in everyone):
            yield from ((candidate, []) for candidate in candidates)
            return
        times = time_candidates(everyone, self._graph.macs_per_pixel)
        for winner in sorted(range(len(candidates)), key=lambda i: times[i] * (TIE if i else 1)):
            trials = [
                Trial(c.target.name, c.config.precision, c.form, times[i], i == winner)
                for i, c in enumerate(everyone)
            ]
            yield candidates[winner], trials

    def _compile(
        self, model: ir.Model, description: Description, targets: list[Target], every_form: bool
    ) -> Iterator[Candidate]:
        """Compile for each target in turn. It is an error only if none takes the graph."""
        refusals = []
        for target in targets:
            config = configure(description.spec, description.precision, target, self._request)
            try:
                forms = compile_forms(model, description, target, config, self._folder, every_form)
            except SrdeployError as error:
                refusals.append(error)
                if len(refusals) == len(targets):
                    raise
                log.info("One backend is left out. %s", error)
            else:
                yield from forms

    def _baselines(self, target: Target) -> list[Candidate]:
        """Compile what would run in place of a reduced precision: FP16 on a GPU, else FP32."""
        on_gpu, request = target.device is Device.CUDA, self._request
        plain = Precision.FP16 if on_gpu else Precision.FP32
        reduced = self._precision not in (Precision.FP32, Precision.FP16)
        if not (reduced and self._converting and request.tune) or target.why_unavailable():
            return []
        graph = self._graph
        model = where_it_fits(graph, graph.model).model if on_gpu else graph.model
        targets = choose(request.backend, request.device or target.device, plain)
        return [
            next(self._compile(model, replace(self._description, precision=plain), targets, False))
        ]
