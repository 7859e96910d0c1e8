"""An engine's quality against what it was made from."""

from pathlib import Path

from srdeploy.engines.manifest import Manifest, read_manifest
from srdeploy.evaluate.pairs import PHOTOS, read_pairs
from srdeploy.evaluate.validate import Budget, Validation, cases, compare
from srdeploy.exporters.reference import Reference, find_reference
from srdeploy.media.folders import list_pictures
from srdeploy.pipeline.arguments import PathName, choice, optional_path
from srdeploy.pipeline.load import load_or_simulate
from srdeploy.spec import ReferenceChoice


def validate(
    engine: PathName,
    data: PathName | None = None,
    *,
    max_drop: float | None = None,
    reference: str = "source",
) -> Validation:
    """The result says whether it `passed`. The budget defaults to the one it was built to."""
    path, folder = Path(engine), optional_path(data)
    manifest = read_manifest(path)
    budget = Budget(manifest.gate.max_drop_db if max_drop is None else max_drop)
    if folder is not None:
        list_pictures(folder)
    truth = reference_of(path, manifest, reference)
    loaded, simulated = load_or_simulate(path, manifest)
    with loaded:
        return compare(
            loaded,
            cases(truth.engine, read_pairs(folder, manifest.spec.scale)),
            budget,
            reference=truth.name,
            pictures=str(folder or PHOTOS),
            simulated=simulated,
        )


def reference_of(engine: Path, manifest: Manifest, reference: str = "source") -> Reference:
    export = engine.resolve().parent / manifest.export_path
    against = choice(ReferenceChoice, reference)
    return find_reference(manifest.source, manifest.spec, export, manifest.export_sha256, against)
