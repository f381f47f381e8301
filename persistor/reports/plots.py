"""Lays out the HTML report's plots. `templates/plots.html` draws them as inline SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from persistor.reports.sentences.layers import percent
from persistor.results import LayerRow

Point = tuple[float, float]

# The room around the plotted area, for the labels of the axes.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 8, 22
_SCATTER_SIZE, _LAYERS_SIZE = (258, 222), (880, 230)
# The plot of layers shows relative errors between these powers of ten.
_LOWEST_DECADE, _HIGHEST_DECADE = -7, 2
_MOST_TICKS = 5


@dataclass(frozen=True)
class Marker:
    at: Point
    style: str
    tooltip: str


@dataclass(frozen=True)
class Plot:
    """A plot in the coordinates of its picture, where y grows downwards."""

    size: tuple[int, int]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    paths: Sequence[tuple[str, str]]
    """The CSS class and the SVG path data of each line or cloud of points."""
    markers: Sequence[Marker] = ()

    @property
    def area(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom edges of the plotted area."""
        return _LEFT, _TOP, self.size[0] - _RIGHT, self.size[1] - _BOTTOM


def scatter_plot(points: Sequence[Point]) -> Plot:
    """Plots each (golden, actual) pair. Equal values lie on the diagonal."""
    values = [value for point in points for value in point]
    low, high = min(values), max(values)
    margin = (high / 25 - low / 25) or abs(high) / 25 or 1
    ticks = _round_numbers(low - margin, high + margin)
    x, y = _scales(_SCATTER_SIZE, (low - margin, high + margin), (low - margin, high + margin))
    dots = dict.fromkeys(f"M{x(golden):.0f} {y(actual):.0f}h0" for golden, actual in points)
    diagonal = _line((x(end), y(end)) for end in (low - margin, high + margin))
    return Plot(
        _SCATTER_SIZE,
        [(x(tick), f"{tick:.4g}") for tick in ticks],
        [(y(tick), f"{tick:.4g}") for tick in ticks],
        [("expected", diagonal), ("dots", "".join(dots))],
    )


def layer_plot(layers: Sequence[LayerRow]) -> Plot:
    """Plots the errors of each layer in order, on a logarithmic scale."""
    whole, added, explained = (
        [_decade(getattr(layer, name)) for layer in layers]
        for name in ("error", "added_error", "explained_error")
    )
    low = math.floor(min(*whole, *added, *explained))
    high = max(math.ceil(max(*whole, *added, *explained)), low + 1)
    x, y = _scales(_LAYERS_SIZE, (0.5, len(layers) + 0.5), (low - 0.2, high + 0.1))
    numbers = range(1, len(layers) + 1)
    markers = [
        Marker(
            (x(number), y(height)),
            "failed" if layer.fault else "passed",
            f"{number}. {layer.node} adds {percent(layer.added_error)}, and its precision "
            f"explains {percent(layer.explained_error)}",
        )
        for number, layer, height in zip(numbers, layers, added, strict=True)
    ]
    return Plot(
        _LAYERS_SIZE,
        [(x(number), str(number)) for number in numbers[:: -(-len(layers) // 20)]],
        [(y(power), f"{100 * 10.0**power:g}%") for power in range(low, high + 1)],
        [
            (style, _line(zip(map(x, numbers), map(y, heights), strict=True)))
            for style, heights in (("expected", explained), ("whole", whole))
        ],
        markers,
    )


def _decade(error: float) -> float:
    return min(math.log10(max(error, 10.0**_LOWEST_DECADE)), _HIGHEST_DECADE)


def _scales(
    size: tuple[int, int], across: Point, up: Point
) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """Returns the functions that turn an x value and a y value into coordinates of the picture."""

    def scale(values: Point, start: int, end: int) -> Callable[[float], float]:
        low, high = values
        return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)

    return scale(across, _LEFT, size[0] - _RIGHT), scale(up, size[1] - _BOTTOM, _TOP)


def _round_numbers(low: float, high: float) -> list[float]:
    """Returns a few evenly spaced round numbers between `low` and `high`."""
    least = (high - low) / _MOST_TICKS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _line(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in points)
