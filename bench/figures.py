"""A measured figure, and whether it meets its target."""

import operator
from dataclasses import dataclass

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def meets(value, target):
    """Whether `value` meets a target such as `">= 2"` or `"0.76 to 0.84"`.

    >>> meets(2.0, ">= 2"), meets(2.0, "> 2"), meets(0.9, "0.76 to 0.84")
    (True, False, False)
    """
    match target.split():
        case [sign, bound] if sign in COMPARISONS:
            return COMPARISONS[sign](value, float(bound))
        case [low, "to", high]:
            return float(low) <= value <= float(high)
    raise ValueError(f"a target is written as '>= 2' or '0.76 to 0.84', got {target!r}")


@dataclass(frozen=True)
class Figure:
    benchmark: str
    name: str
    value: object
    target: str = ""

    def verdict(self):
        if not self.target:
            return ""
        return "met" if meets(self.value, self.target) else "MISSED"

    def cells(self):
        """Its row of the table."""
        shown = f"{self.value:.4g}" if isinstance(self.value, float) else str(self.value)
        return self.benchmark, self.name, shown, self.target, self.verdict()


def table(figures):
    """The lines of a table of the figures, and last a count of the targets that were met."""
    rows = [("benchmark", "figure", "measured", "target", ""), *(x.cells() for x in figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    verdicts = [figure.verdict() for figure in figures if figure.target]
    return [*lines, f"{verdicts.count('met')} of {len(verdicts)} targets are met."]
