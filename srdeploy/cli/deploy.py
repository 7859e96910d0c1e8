from srdeploy.cli import options as o
from srdeploy.cli.common import print_json, print_table, remember, say
from srdeploy.errors import QualityError
from srdeploy.spec import DEFAULT_MAX_DROP_DB, Io, Matrix


def deploy(
    model: o.Model,
    scale: o.Scale = None,
    weights: o.Weights = None,
    random_weights: o.RandomWeights = False,
    no_optimize: o.NoOptimize = False,
    io: o.IoForm = Io.FLOAT,
    matrix: o.ColorMatrix = Matrix.BT601,
    value_range: o.ValueRange = None,
    recursions: o.Recursions = None,
    residual_scale: o.ResidualScale = None,
    fp32: o.Fp32 = False,
    fp16: o.Fp16 = False,
    int8: o.Int8 = False,
    max_drop: o.MaxDrop = DEFAULT_MAX_DROP_DB,
    calib: o.Calib = None,
    calib_frames: o.CalibFrames = False,
    distil: o.Distil = False,
    backend: o.Backend = "auto",
    device: o.OnDevice = None,
    size: o.FixedSize = None,
    data: o.Data = None,
    report: o.Report = None,
    json: o.Json = False,
) -> None:
    """Export, build, validate and time. Without a precision, picks the fastest within budget."""
    precision = o.one_precision(fp32, fp16, int8)
    from srdeploy.evaluate.summary import engine_lines
    from srdeploy.pipeline.deploy import deploy
    from srdeploy.pipeline.report import check_report_path, report_deployment, results_table
    from srdeploy.stored import plain

    check_report_path(report)
    result = deploy(
        model,
        scale,
        precision,
        data=data,
        backend=backend,
        device=device,
        size=size,
        calib=calib,
        calib_frames=calib_frames,
        max_drop=max_drop,
        distil=distil,
        weights=weights,
        random_weights=random_weights,
        optimize=not no_optimize,
        io=io,
        matrix=matrix,
        value_range=value_range,
        recursions=recursions,
        residual_scale=residual_scale,
    )
    remember("export", result.onnx)
    if result.engine:
        remember("engine", result.engine)
    if result.engines:
        report = report_deployment(report, result, data)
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
        say(f"Engine: {result.engine or 'none passed'}. Report: {report}.\n")
        header, *rows = results_table(result.engines)
        print_table(header, rows)
    if not result.engine:
        reasons = [
            *result.refused.values(),
            *(f for e in result.engines for f in e.validation.failures),
        ]
        raise QualityError(f"No engine meets the budget: {'; '.join(reasons)}.")
