"""Chooses a chart's axes: their ranges, whether one is logarithmic, and their ticks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LOG_SCALE_RATIO = 300
_SPIKE_SPANS = 4  # a value this many times the usual range away from it would flatten the rest


class UsualRange(NamedTuple):
    """Where the finite values of a line lie, apart from the 2% at either end."""

    low: float
    high: float
    positive_low: float  # the tenth percentile, or 0 if a log axis would hide more than a stray 0

    @classmethod
    def of(cls, values: Floats) -> "UsualRange | None":
        ordered = np.sort(values[np.isfinite(values)])
        if not (count := len(ordered)):
            return None
        stray = -(-count // 50) if count >= 10 else 0
        is_positive = ordered[0] >= 0 and ordered[stray] > 0
        return cls(
            ordered[stray], ordered[-1 - stray], ordered[max(stray, count // 10)] if is_positive else 0.0
        )


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def fraction(self, values: Any) -> Floats:
        """Return where values lie, from 0 to 1.

        One beyond an end lies on it, and one that is not finite is NaN.
        """
        scale: Any = np.log10 if self.is_log else np.asarray
        inside = np.where(np.isfinite(values), np.clip(values, self.low, self.high), np.nan)
        fractions: Floats = (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return fractions


def x_axis(title: str, values: Floats) -> Axis:
    low, high = _widened(values.min(), values.max())
    return Axis(title, low, high, _linear_ticks(low, high, is_whole=bool((values % 1 == 0).all())))


def y_axis(title: str, values: Floats, ranges: Sequence[UsualRange]) -> Axis:
    """Return an axis on which the lines can be read.

    Spikes, and a 0 on a log axis, may lie beyond its ends.
    """
    values = values[np.isfinite(values)]
    if not ranges:
        return Axis(title, 0.0, 1.0, {})
    low, high = min(it.low for it in ranges), max(it.high for it in ranges)
    if 0 < _LOG_SCALE_RATIO * min(it.positive_low for it in ranges) < high:
        low, high = values[values > 0].min() / 1.2, values.max() * 1.2
        decades = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        ticks = [10.0**it for it in decades[:: -(-len(decades) // 6)]]
        return Axis(f"{title} (log scale)", low, high, _labelled(ticks), is_log=True)
    reach = _SPIKE_SPANS * (high - low) or math.inf
    shown = np.append(values[(values >= low - reach) & (values <= high + reach)], [low, high])
    margin = (shown.max() - shown.min()) / 25
    low, high = _widened(shown.min() - margin, shown.max() + margin)
    return Axis(title, low, high, _linear_ticks(low, high))


def _widened(low: float, high: float) -> tuple[float, float]:
    room = 0.0 if high - low > 1e-12 * abs(high) else abs(high) / 10 or 1.0
    return float(low - room), float(high + room)


def _linear_ticks(low: float, high: float, *, is_whole: bool = False) -> dict[float, str]:
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
    stride = next(it * magnitude for it in (1, 2, 5, 10) if (high - low) / (it * magnitude) <= 6.5)
    stride = max(stride, 1.0) if is_whole else stride
    return _labelled([it * stride for it in range(math.ceil(low / stride), math.floor(high / stride) + 1)])


def _labelled(ticks: list[float]) -> dict[float, str]:
    short = {tick: _short_label(tick) for tick in ticks}
    return short if len(set(short.values())) == len(ticks) else {tick: f"{tick:,.13g}" for tick in ticks}


def _short_label(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * (10 if suffix == "k" else 1) <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")
