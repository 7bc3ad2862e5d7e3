"""The 95% interval of a mean over a few seeds, by Student's t distribution."""

import math
from collections.abc import Sequence
from statistics import stdev

import numpy as np


def t_quantile(degrees: int) -> float:
    """Return the 97.5% point of Student's t distribution, by numerical integration.

    With ν degrees of freedom and t = √ν·tan(x), the density of x is proportional to cos(x)^(ν − 1).
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def t_interval(values: Sequence[float]) -> float:
    """Return half the width of the interval of their mean. It needs at least two values."""
    return t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
