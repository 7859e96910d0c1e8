"""One self-contained HTML page about an engine."""

from dataclasses import dataclass
from pathlib import Path

import jinja2

from srdeploy.artifacts.manifest import Manifest
from srdeploy.files import atomic
from srdeploy.quality.frame_rate import FrameRate
from srdeploy.quality.gate import Validation
from srdeploy.report.pictures import Crops, ErrorMap
from srdeploy.report.plot import Point, scatter


@dataclass(frozen=True)
class Page:
    engine: str
    manifest: Manifest
    validation: Validation
    marks: str
    """Of the model, so that a later report knows whether it may replace this one."""
    speed: str
    frame_rate: FrameRate | None
    notes: list[str]
    table: list[list[str]]
    points: list[Point]
    crops: list[Crops]
    error_map: ErrorMap
    versions: dict[str, str]


def write_report(path: Path, page: Page) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("srdeploy.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    plot = scatter(page.points, page.validation.bicubic_score.psnr_db) if page.points else None
    with atomic(path) as draft:
        draft.write_text(
            templates.get_template("page.html").render(**vars(page), plot=plot), "utf-8", "replace"
        )
