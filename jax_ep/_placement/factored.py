"""Recognises the optimiser statistics that all experts share, which no reordering changes.

To save memory, optax's Adafactor and SM3 reduce their statistics over some of a weight's axes,
and the experts' may be one. A shape alone cannot tell, since H or F may equal E.
"""

import re
from collections.abc import Mapping

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]


def is_shared(path: str, shapes: Shapes, leading: tuple[int, ...]) -> bool:
    """The shapes of weights start with `leading`, whose last axis is the experts'."""
    return _adafactor(path, shapes, leading) or _sm3(path, shapes, len(leading) - 1)


def _adafactor(path: str, shapes: Shapes, leading: tuple[int, ...]) -> bool:
    """`v_row` lacks the weight's longest axis, and `v_col` its second longest."""
    if not (found := re.fullmatch(r"(.*/|)(v_row|v_col)(/.*|)", path)):
        return False
    before, name, after = found.groups()
    row, column = (shapes.get(before + part + after) for part in ("v_row", "v_col"))
    if not row or not column:
        return False
    for place in range(len(row) + 1):
        weight = (*row[:place], max(column), *row[place:])
        second, longest = np.argsort(weight)[-2:]
        fits = longest == place and (*weight[:second], *weight[second + 1 :]) == column
        if fits and weight[: len(leading)] == leading:
            return bool(len(leading) - 1 == (longest if name == "v_row" else second))
    return False


def _sm3(path: str, shapes: Shapes, axis: int) -> bool:
    """`mu` is a vector for each axis of the weight, whose shape `nu` has."""
    if not (found := re.fullmatch(r"(.*/|)mu(/.*|)/(\d+)(/value|)", path)):
        return False
    before, weight, index, after = found.groups()
    shape, own = shapes.get(f"{before}nu{weight}{after}", ()), int(index)
    return own != axis and shapes[path] == shape[own : own + 1]
