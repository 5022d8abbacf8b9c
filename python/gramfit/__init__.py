"""Fast, accurate linear regression. Start with `gramfit.fit`."""

from gramfit.api.config import backends, show_config
from gramfit.api.fit import fit
from gramfit.core.errors import ConvergenceWarning, DivergenceError, RankWarning
from gramfit.core.huber import Huber
from gramfit.core.version import __version__
from gramfit.results.fit import Fit

# These load on first use, which keeps `import gramfit` close to the time of `import numpy`.
lazy import gramfit.plot as plot  # noqa: F401
lazy import gramfit.sklearn as sklearn  # noqa: F401
lazy from gramfit.api.cost import cost, cost_and_gradient, gradient
lazy from gramfit.api.cross_validate import cross_validate
lazy from gramfit.api.fit_batches import fit_batches
lazy from gramfit.api.fit_groups import fit_groups
lazy from gramfit.api.fit_path import fit_path
lazy from gramfit.api.fit_rolling import fit_rolling
lazy from gramfit.api.load import load
lazy from gramfit.api.moments import Moments
lazy from gramfit.api.scaling import scaling
lazy from gramfit.api.try_learning_rates import try_learning_rates
lazy from gramfit.core.hac import DriscollKraay, NeweyWest
lazy from gramfit.solvers.gradient_descent.settings import GradientDescent

__all__ = [
    "ConvergenceWarning",
    "DivergenceError",
    "DriscollKraay",
    "Fit",
    "GradientDescent",
    "Huber",
    "Moments",
    "NeweyWest",
    "RankWarning",
    "__version__",
    "backends",
    "cost",
    "cost_and_gradient",
    "cross_validate",
    "fit",
    "fit_batches",
    "fit_groups",
    "fit_path",
    "fit_rolling",
    "gradient",
    "load",
    "scaling",
    "show_config",
    "try_learning_rates",
]


def __dir__() -> list[str]:
    """`help` reads each name, and would fail at `sklearn` where scikit-learn is missing."""
    return [*__all__, "plot"]
