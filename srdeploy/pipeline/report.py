"""Gathering what the HTML report shows."""

from collections.abc import Sequence
from pathlib import Path

from srdeploy.engines.manifest import engine_files, read_manifest
from srdeploy.errors import SrdeployError
from srdeploy.evaluate.pairs import read_pairs
from srdeploy.evaluate.report import Page, Point, views, write_report
from srdeploy.evaluate.summary import engine_lines
from srdeploy.evaluate.validate import Validation
from srdeploy.pipeline.bench import bench
from srdeploy.pipeline.deploy import Deployed, Deployment
from srdeploy.pipeline.doctor import versions
from srdeploy.pipeline.load import load_or_simulate
from srdeploy.pipeline.validate import reference_of
from srdeploy.progress import log

SHOWN_PICTURES = 3


def check_report_path(path: Path | None) -> None:
    """No input is an HTML file, so this also keeps a report from replacing one."""
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise SrdeployError(f"The report would be {path}, but it is a web page. End it in .html.")


def report_validation(
    path: Path, engine: Path, validation: Validation, data: Path | None, reference: str
) -> None:
    timing = (
        None if validation.simulated else bench(engine, seconds=1, pytorch=reference == "source")
    )
    only = Deployed(engine, read_manifest(engine), validation, timing)
    _write(path, [only], only, {}, data, reference)
    log.info("Wrote %s.", path)


def report_deployment(path: Path | None, deployment: Deployment, data: Path | None) -> Path:
    engines = deployment.engines
    shown = next((one for one in engines if one.engine == deployment.engine), engines[0])
    path = path or shown.engine.with_suffix(".html")
    _write(path, engines, shown, deployment.refused, data, "source")
    return path


def results_table(engines: Sequence[Deployed]) -> list[list[str]]:
    """One column for each method and one row for each figure, which suits a narrow terminal."""
    first, timing = engines[0].validation, engines[0].benchmark
    size = f" at {timing.size}" if timing else ""
    labels = [
        "PSNR (dB)",
        "SSIM",
        "Drop (dB)",
        "Agreement (dB)",
        f"p50{size} (ms)",
        "p99 (ms)",
        "Frames/s",
    ]
    labels += ["Output MP/s", "Speed-up", "Peak memory (MB)", "Size (MB)", "Gate"]
    columns = {
        name: [f"{score.psnr_db:.3f}", f"{score.ssim:.4f}"]
        for name, score in (
            ("bicubic", first.bicubic_score),
            (first.reference, first.reference_score),
        )
    }
    if timing and (plain := timing.pytorch_latency):
        columns[first.reference] += ["", "", f"{plain.p50_ms:.1f}", f"{plain.p99_ms:.1f}"]
    for one in engines:
        v, b = one.validation, one.benchmark
        cells = [
            f"{v.engine_score.psnr_db:.3f}",
            f"{v.engine_score.ssim:.4f}",
            f"{v.drop_db:z.4f}",
            f"{v.agreement_db:.1f}",
        ]
        if b is None:
            cells += ["not run"] * 6
        else:
            cells += [
                f"{b.latency.p50_ms:.1f}",
                f"{b.latency.p99_ms:.1f}",
                f"{b.frames_per_second:.1f}",
            ]
            cells += [
                f"{b.output_megapixels_per_second:.1f}",
                f"{b.speedup:.1f}x" if b.speedup else "",
                f"{b.peak_memory_mb:.0f}",
            ]
        files = engine_files(one.engine, one.manifest.target)
        megabytes = (
            sum(file.stat().st_size for role, file in files.items() if role != "graph") / 1e6
        )
        columns[_label(one)] = [*cells, f"{megabytes:.2f}", "PASS" if v.passed else "FAIL"]
    rows = [
        [label, *(c[i] if i < len(c) else "" for c in columns.values())]
        for i, label in enumerate(labels)
    ]
    return [["", *columns], *rows]


def _label(one: Deployed) -> str:
    return one.manifest.precision.upper() + (" (simulated)" if one.validation.simulated else "")


def _write(
    path: Path,
    engines: list[Deployed],
    shown: Deployed,
    refused: dict[str, str],
    data: Path | None,
    reference: str,
) -> None:
    manifest, validation = shown.manifest, shown.validation
    points = [
        Point(_label(e), e.benchmark.latency.p50_ms, e.validation.engine_score.psnr_db)
        for e in engines
        if e.benchmark
    ]
    if shown.benchmark and (plain := shown.benchmark.pytorch_latency):
        points.append(Point(validation.reference, plain.p50_ms, validation.reference_score.psnr_db))
    others = [image.name for image in validation.images if image.name != validation.worst_image]
    names = {validation.worst_image, *others[: SHOWN_PICTURES - 1]}
    pairs = [pair for pair in read_pairs(data, manifest.spec.scale) if pair.name in names]
    pairs.sort(key=lambda pair: pair.name != validation.worst_image)
    with load_or_simulate(shown.engine, manifest)[0] as engine:
        crops, error_map = views(
            engine, reference_of(shown.engine, manifest, reference).engine, pairs
        )
    notes = [line for one in engines for line in engine_lines(one.manifest)]
    notes += [f"No {name.upper()} engine. {reason}" for name, reason in refused.items()]
    speedup = shown.benchmark.speedup if shown.benchmark else None
    page = Page(
        shown.engine.name,
        manifest,
        validation,
        speedup,
        notes,
        results_table(engines),
        points,
        crops,
        error_map,
        versions(),
    )
    write_report(path, page)
