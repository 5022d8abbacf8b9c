"""The result of `gramfit.fit_path`."""

from dataclasses import dataclass

import numpy as np

from gramfit.core.types import Float64Array
from gramfit.results.formatting import format_table

_MAX_PRINTED_ROWS = 12


@dataclass(frozen=True, eq=False, repr=False)
class LassoPath:
    """The lasso fit at each of several penalties.

    With a 2-D y, each array but `lassos` has a second axis for the targets.

    Attributes:
        lassos: The penalties, in descending order.
        coef: Shape (lassos, terms), in the data's units.
        intercept: Shape (lassos,). It is 0 with intercept=False.
        cost: Shape (lassos,): J, as in `Fit.cost`.
        names: The names of the terms.
    """

    lassos: Float64Array
    coef: Float64Array
    intercept: Float64Array
    cost: Float64Array
    names: tuple[str, ...]

    def __repr__(self) -> str:
        count = len(self.lassos)
        table = [["lasso", "nonzero", "cost"]]
        for step in np.unique(np.linspace(0, count - 1, _MAX_PRINTED_ROWS).round().astype(int)):
            nonzero_count, cost = np.count_nonzero(self.coef[step]), self.cost[step].sum()
            table.append([f"{self.lassos[step]:.6g}", f"{nonzero_count:,}", f"{cost:.6g}"])
        title = f"Path of {count:,} lassos over {len(self.names):,} terms"
        return "\n".join([title, *format_table(table)])
