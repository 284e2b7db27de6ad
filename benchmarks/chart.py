"""The README's chart."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "single": "One request: tokens/s\n(higher is better)",
    "batch": "16 requests: tokens/s\n(higher is better)",
    "long": "1,024-token prompt: seconds\nto first token (lower is better)",
}


def _weight_bits(system: str) -> int:
    return next((bits for bits in (4, 8, 16) if str(bits) in system), 32)


def draw(samples: dict[str, dict[str, dict[str, list[float]]]], file: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True
    ):
        (by_system,) = samples[workload].values()
        names = sorted(
            by_system.keys() - {"bare engine"}, key=lambda n: (_weight_bits(n), "triton" in n, n)
        )
        # A gap separates the systems of each width.
        heights = [row + _weight_bits(name).bit_length() / 2 for row, name in enumerate(names)]
        medians = [statistics.median(by_system[name]) for name in names]
        colours = ["#2563eb" if "triton" in name else "#b6bdc9" for name in names]
        labels = ["triton-lm fp32" if name == "triton-lm" else name for name in names]
        bars = axes.barh(heights, medians, color=colours, tick_label=labels)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.margins(x=0.15, y=0.02)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)
