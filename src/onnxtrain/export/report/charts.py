"""The geometry of a line chart, for the page to draw."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 640, 250
LEFT, RIGHT, TOP, BOTTOM = 92, 616, 14, 214
_MOST_POINTS, _MOST_DOTS = 400, 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[Point]
    colour: int = 0
    is_dotted: bool = False
    """Whether each point gets a dot, where they are few."""
    marked: float | None = None
    """The step that shipped."""


@dataclass(frozen=True)
class Drawn:
    curve: Curve
    line: list[Point]
    dots: list[Point]
    mark: Point | None


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Drawn]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    averaged: int
    """How many updates a point of the longest line stands for."""


def chart(title: str, curves: Sequence[Curve], *, from_zero: bool = True) -> Chart:
    """Steps run from 0 to the right."""
    sizes = [math.ceil(len(each.points) / _MOST_POINTS) or 1 for each in curves]
    lines = [_means(each.points, size) for each, size in zip(curves, sizes, strict=True)]
    marks = [next((p for p in each.points if p[0] == each.marked), None) for each in curves]
    last = max([1, *(step for each in curves for step, _ in each.points)])
    values = [value for _, value in itertools.chain(*lines, filter(None, marks))]
    values += [0] * (from_zero or not values)
    levels = _ticks(min(values), max(values))

    def placed(point: Point) -> Point:
        height = (point[1] - levels[0]) / (levels[-1] - levels[0])
        across = LEFT + (RIGHT - LEFT) * point[0] / last
        return round(across, 1), round(BOTTOM - (BOTTOM - TOP) * height, 1)

    drawn = []
    for curve, line, mark in zip(curves, lines, marks, strict=True):
        points = list(map(placed, line))
        dots = points if curve.is_dotted and len(points) <= _MOST_DOTS else []
        drawn += [Drawn(curve, points, dots, mark and placed(mark))] if points else []
    steps = [step for step in _ticks(0, last) if step <= last and step == round(step)]
    return Chart(
        title,
        drawn,
        [(placed((step, 0))[0], f"{step:,.0f}") for step in steps],
        [(placed((0, level))[1], f"{level:,.6g}") for level in levels],
        max(sizes, default=1),
    )


def _means(points: Sequence[Point], size: int) -> list[Point]:
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [tuple(np.mean(group, 0)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    rough = (high - low) / 5 or 1
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
