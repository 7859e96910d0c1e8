"""An engine in plain sentences, for the terminal and the report alike."""

from srdeploy.engines.manifest import Manifest
from srdeploy.spec import Precision


def engine_lines(manifest: Manifest) -> list[str]:
    spec, built = manifest.spec, manifest.built
    lines = [
        f"{spec.name} x{spec.scale} in {manifest.precision.upper()}: {built.runtime} "
        f"{built.runtime_version} ({manifest.backend}) on {manifest.hardware}, for "
        f"{manifest.shapes}.",
        *built.notes,
    ]
    rivals = [t for t in manifest.trials if t.precision is manifest.precision]
    if len(rivals) > 1:
        forms = len({trial.form for trial in rivals}) > 1
        times = (
            f"{t.backend}{f' ({t.form})' if forms else ''} {t.latency_ms:.1f} ms" for t in rivals
        )
        lines.append(f"Chosen by timing: {', '.join(times)}.")
    if not spec.trained:
        lines.append("The weights are untrained, so its pictures are noise.")
    if manifest.gate.simulated:
        lines.append(
            "The plan is built but not yet run. Its quality is simulated from its ONNX graph."
        )
    if manifest.precision is Precision.INT8:
        lines.append(f"{manifest.int8_mac_share:.1%} of the multiply-adds are in INT8.")
        if manifest.int8_weight_bits != 8:
            lines.append("The weights have 7 bits, because 8 overflow on a CPU without VNNI.")
    if (speedup := manifest.speedup_over_float) is not None:
        verdict = "" if speedup > 1 else " INT8 is not faster here, so use a float engine."
        lines.append(f"INT8 runs at {speedup:.2f}x the speed of float.{verdict}")
    return lines
