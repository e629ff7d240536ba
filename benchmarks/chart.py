"""Draw speed and memory beside the peers: RESULTS.json CHART.svg."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.rows import ROWS

_OURS, _PEER = "#0b6bcb", "#aab2bd"
_LINE_INCHES = 0.23
# Text stays text, and ids are fixed, so the same results give the same small file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "onnxtrain", "font.size": 9}


def draw(measured):
    rows = [r for r in ROWS if r.name in measured and not all(c.ours for c in r.contenders)]
    lines = sum(len(row.contenders) + 1.5 for row in rows)
    figure = Figure(figsize=(9, 0.6 + _LINE_INCHES * lines))
    margins = {"left": 0.23, "right": 0.98, "bottom": 0.01, "top": 1 - 0.4 / figure.get_figheight()}
    speed, memory = figure.subplots(1, 2, sharey=True, gridspec_kw=margins | {"wspace": 0.06})
    speed.set_title("Speed, against the plain peer (longer is better)", loc="left", size=10)
    memory.set_title("Peak memory (shorter is better)", loc="left", size=10)
    margin, place = speed.get_yaxis_transform(), 0.0
    for row in rows:
        found = results.figures(row, measured)
        speed.text(-0.6, place, row.title, transform=margin, weight="bold", va="center")
        for each in found.values():
            place += 1
            speed.text(
                -0.02, place, each.contender.label, transform=margin, ha="right", va="center"
            )
            colour = _OURS if each.contender.ours else _PEER
            times = results.ratio(each.speed, found[row.baseline].speed)
            _bar(speed, place, times, "{:.2f}x", colour)
            _bar(memory, place, each.peak and each.peak / 1e9, "{:.2f} GB", colour)
        place += 1.5
    for axes in (speed, memory):
        axes.set_axis_off()
        axes.set(xlim=(0, 1.18 * max(axes.get_xlim()[1], 1)), ylim=(lines - 0.5, -0.6))
    return figure


def _bar(axes, place, value, form, colour):
    bars = axes.barh(place, value or 0, height=0.75, color=colour)
    axes.bar_label(bars, [form.format(value) if value else "not measured"], padding=3)


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    with matplotlib.rc_context(_STYLE):
        draw(results.load(source)).savefig(target, metadata={"Date": None, "Creator": None})
