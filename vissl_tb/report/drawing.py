"""Turns a chart into the coordinates of an inline SVG. `templates/report.html` has its elements."""

from typing import Any, NamedTuple

import numpy as np

from vissl_tb.analysis.charts import Chart, Line

_WIDTH, _HEIGHT = 1000, 520  # of the area inside the axes, in whole units, which keeps the page small
_FEW_POINTS = 15


class Drawing(NamedTuple):
    chart: Chart
    width: int = _WIDTH
    height: int = _HEIGHT

    @property
    def left_margin(self) -> int:
        return 30 + 19 * max(map(len, self.chart.y_axis.ticks.values()), default=0)

    def x(self, values: Any) -> Any:
        return np.rint(_WIDTH * self.chart.x_axis.fraction(values)).astype(int).tolist()

    def y(self, values: Any) -> Any:
        """Return the heights of values. One that is not finite is at the top."""
        return (
            np.rint(_HEIGHT * (1 - np.nan_to_num(self.chart.y_axis.fraction(values), nan=1)))
            .astype(int)
            .tolist()
        )

    def path(self, line: Line) -> str:
        """Return a line's path, with a gap where it is not finite."""
        is_finite = np.isfinite(line.y)
        points = zip(self.x(line.x), self.y(line.y), is_finite, [False, *is_finite], strict=False)
        return "".join(
            f" {x} {y}" if goes_on else f"M{x} {y} {x} {y}" for x, y, is_drawn, goes_on in points if is_drawn
        )

    def dots(self, line: Line) -> list[tuple[int, int]]:
        is_finite = np.isfinite(line.y)
        is_sparse = is_finite.sum() < _FEW_POINTS and (
            len(self.chart.lines) < _FEW_POINTS or is_finite.sum() == 1
        )
        return (
            list(zip(self.x(line.x[is_finite]), self.y(line.y[is_finite]), strict=True)) if is_sparse else []
        )

    def band(self, line: Line) -> str:
        low, high = line.band or (line.y, line.y)
        outline = line._replace(x=np.concatenate([line.x, line.x[::-1]]), y=np.concatenate([low, high[::-1]]))
        return self.path(outline)

    @staticmethod
    def values_of(line: Line) -> str:
        """Say where a line ends, and what its extremes are."""
        finite = line.y[np.isfinite(line.y)]
        extremes = f", lowest {finite.min():.4g}, highest {finite.max():.4g}" if len(finite) > 1 else ""
        return f"last {line.y[-1]:.4g} at {line.x[-1]:.10g}{extremes}"
