"""Plots of a fit, drawn with matplotlib."""

from gramfit.plot.cost_history import cost
from gramfit.plot.cost_surface import contour, surface
from gramfit.plot.diagnostics import leverage, qq
from gramfit.plot.estimates import coefficients
from gramfit.plot.rows import line, residuals
from gramfit.plot.selection import cross_validation, path

__all__ = [
    "coefficients",
    "contour",
    "cost",
    "cross_validation",
    "leverage",
    "line",
    "path",
    "qq",
    "residuals",
    "surface",
]
