"""The README's chart."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "single": "One request: tokens/s\n(higher is better)",
    "batch": "16 requests: tokens/s\n(higher is better)",
    "long": "1,024-token prompt: seconds\nto first token (lower is better)",
}


def draw(samples: dict[str, dict[str, dict[str, list[float]]]], file: Path) -> None:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True
    ):
        (by_system,) = samples[workload].values()
        names = sorted(
            by_system.keys() - {"bare engine"}, key=lambda n: ("8" not in n, "triton" in n, n)
        )
        colours = ["#2563eb" if "triton" in name else "#b6bdc9" for name in names]
        bars = axes.barh(
            names, [statistics.median(by_system[name]) for name in names], color=colours
        )
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.margins(x=0.15)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)
