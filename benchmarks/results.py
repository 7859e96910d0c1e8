"""The tables and the plot of `benchmarks.peers`."""

from pathlib import Path
from typing import Any

from benchmarks.networks import markdown

RUNTIMES = ["PyTorch", "torch.compile", "ONNX Runtime", "OpenVINO", "ncnn", "NNCF INT8"]
OURS = ["srdeploy FP32", "srdeploy INT8"]


def tables(results: dict[str, Any]) -> str:
    """For each size: the speed-ups, then milliseconds, PSNR, memory and share of the ceiling."""
    text = ""
    for size, measured in results.items():
        summary = [[f"{size}", "Fastest stock float", "FP32 speed-up", "INT8 speed-up"]]
        details = [[f"{size}", *RUNTIMES, *OURS]]
        for name, result in measured.items():
            rows = result["rows"]
            details.append([name, *(_cell(result, runtime) for runtime in RUNTIMES + OURS)])
            if floats := {r: rows[r]["ms"] for r in RUNTIMES if r in rows and "INT8" not in r}:
                best = min(floats, key=floats.get)
                gains = [f"{floats[best] / rows[o]['ms']:.2f}x" if o in rows else "-" for o in OURS]
                summary.append([name, best, *gains])
        text += f"{markdown(summary, 2)}\n{markdown(details)}\n"
    return text


def _cell(result: dict[str, Any], runtime: str) -> str:
    if (row := result["rows"].get(runtime)) is None:
        return "-"
    ceiling = result["ceilings"]["INT8" if "INT8" in runtime else "FP32"]
    quality = f"{row['psnr_db']:.2f} dB" if row["psnr_db"] else "untrained"
    share = row["macs"] / row["ms"] * 1000 / ceiling
    return (
        f"**{row['ms']:.{int(row['ms'] < 100)}f} ms**<br>{quality}<br>{row['peak_mb']:.0f} "
        f"MB<br>{share:.0%}"
    )


def plot(measured: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    trained = {n: r["rows"] for n, r in measured.items() if r["rows"][OURS[0]]["psnr_db"]}
    figure = Figure((11, 2.8 * (len(trained) // 4 + 1)), dpi=90, layout="constrained")
    for index, (name, rows) in enumerate(trained.items(), 1):
        axes = figure.add_subplot(len(trained) // 4 + 1, 4, index, title=name)
        for number, runtime in enumerate(RUNTIMES + OURS):
            if row := rows.get(runtime):
                style = {"marker": "*", "s": 150} if runtime in OURS else {"s": 30}
                color = f"C{(7, 5, 4, 9, 8, 1, 0, 2)[number]}"
                axes.scatter(row["ms"], row["psnr_db"], label=runtime, color=color, **style)
        axes.set(xlabel="ms per frame", ylabel="PSNR (dB)")
        axes.margins(0.12)
        axes.set_xlim(left=0)
    fullest = max(figure.axes, key=lambda axes: len(axes.collections))
    figure.legend(*fullest.get_legend_handles_labels(), loc="lower right")
    figure.savefig(path)
