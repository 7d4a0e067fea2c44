"""Range checks for numbers that a user gives. This module loads without torch.

Each function takes values by name, and raises `ValueError` with the name of the first one that is
out of range. NaN and infinity are always out of range. `None` passes, since it stands for a
default. So does a tensor, whose value cannot be read while a step is traced.

>>> require_fraction(momentum=1.0)
Traceback (most recent call last):
ValueError: momentum must be at least 0 and below 1, got 1.0
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any


def require_at_least(least: float, /, **values: object) -> None:
    """Refuse a number below `least`."""
    require_that(lambda x: least <= x < math.inf, f"at least {least}", values)


def require_positive(**values: object) -> None:
    """Refuse a number that is not above 0."""
    require_that(lambda x: 0 < x < math.inf, "above 0", values)


def require_fraction(**values: object) -> None:
    """Refuse a number outside [0, 1), the range of a decay rate or a dropout rate."""
    require_that(lambda x: 0 <= x < 1, "at least 0 and below 1", values)


def require_probability(**values: object) -> None:
    """Refuse a number outside [0, 1]."""
    require_that(lambda x: 0 <= x <= 1, "from 0 to 1", values)


def require_that(holds: Callable[[Any], bool], expected: str, values: Mapping[str, object]) -> None:
    """Refuse a number for which `holds` is false. `expected` says in words what would be right."""
    for name, value in values.items():
        if isinstance(value, Real) and not holds(value):
            raise ValueError(f"{name} must be {expected}, got {value}")
