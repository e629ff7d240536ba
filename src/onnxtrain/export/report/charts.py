"""The geometry of a line chart, for the page to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 640, 220
LEFT, RIGHT, TOP, BOTTOM = 64, 620, 10, 192
_MOST_POINTS = 400

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    line: list[Point]
    dots: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    averaged: int
    """How many updates each point of the line stands for."""


def chart(title: str, line: Sequence[Point], dots: Sequence[Point] = ()) -> Chart:
    """Steps run from 0 to the right, and values from 0 upwards."""
    size = math.ceil(len(line) / _MOST_POINTS) or 1
    means = [tuple(np.mean(line[start : start + size], 0)) for start in range(0, len(line), size)]
    last = max([1, *(step for step, _ in [*line, *dots])])
    values = [0, *(value for _, value in [*means, *dots])]
    levels = _ticks(min(values), max(values))

    def across(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last, 1)

    def up(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    steps = [step for step in _ticks(0, last) if step <= last and step == round(step)]
    return Chart(
        title,
        [(across(step), up(value)) for step, value in means],
        [(across(step), up(value)) for step, value in dots],
        [(across(step), f"{step:,.0f}") for step in steps],
        [(up(level), f"{level:,.6g}") for level in levels],
        size,
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    rough = (high - low) / 5 or 1
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
