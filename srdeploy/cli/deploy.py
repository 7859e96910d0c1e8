from typing import Annotated

from typer import Option

from srdeploy.cli import options as o
from srdeploy.cli.common import print_json, print_table, remember, say
from srdeploy.compiler.request import BuildRequest, ExportRequest
from srdeploy.errors import QualityError


@o.flags()
def deploy(
    model: o.Model,
    exported: ExportRequest,
    request: BuildRequest,
    data: o.Data = None,
    fps: Annotated[
        float | None,
        Option(
            help="Exit 1 unless 99% of whole frames of --size keep this rate. MODEL may be auto."
        ),
    ] = None,
    report: o.Report = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Export, build, validate and time. Without a precision, picks the fastest within budget."""
    from srdeploy.compiler.deploy import deploy
    from srdeploy.documents import plain
    from srdeploy.report.gather import check_report_path, report_deployment, results_table
    from srdeploy.report.summary import engine_lines

    check_report_path(report, overwrite)
    result = deploy(model, exported, request, data, fps)
    remember("export", result.onnx)
    if result.engine:
        remember("engine", result.engine)
    if result.engines:
        check_report_path(report, overwrite, result.engines[0].manifest.source)
        report = report_deployment(report, result, data, request.reference)
    if json:
        print_json({**plain(result), "report": report})
    elif result.engines:
        for one in result.engines:
            for line in engine_lines(one.manifest):
                say(line)
        for name, reason in result.refused.items():
            say(f"No {name.upper()} engine. {reason}")
        checked = result.engines[0].validation
        say(f"Pictures: {checked.pictures}. Protocol: {checked.protocol}.")
        say(f"Engine: {result.engine or 'none is chosen'}. Report: {report}.\n")
        header, *rows = results_table(result.engines)
        print_table(header, rows)
    rates = [e.frame_rate.p99_fps for e in result.engines if e.frame_rate and e.validation.passed]
    if not result.engine and rates:
        raise QualityError(
            f"No engine keeps {fps:g} frames/s: the best keeps {max(rates):.1f} at the 99th "
            "percentile. Use a smaller --size, or `deploy auto` for a lighter model."
        )
    if not result.engine:
        reasons = [
            *result.refused.values(),
            *(f for e in result.engines for f in e.validation.failures),
        ]
        raise QualityError(f"No engine meets the budget: {'; '.join(reasons)}.")
