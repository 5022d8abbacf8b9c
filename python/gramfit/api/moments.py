"""`gramfit.Moments`: the sufficient statistics of a fit, which add across sets of rows."""

import os
from dataclasses import replace
from typing import Any

from gramfit.core.options import FitOptions
from gramfit.design.labeled_moments import LabeledMoments
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.pipeline import fit_moments
from gramfit.results.fit import Fit
from gramfit.sources.formula import resolve_formula
from gramfit.sources.selection import select_source
lazy from gramfit.results.serialization import read_moments, save_moments


class Moments:
    """The sums of products of [1 X y], to about 30 digits. Create them with `Moments.of`.

    They are immutable, and add with `+` or `sum` in any order. Their size does not grow with the
    rows, but they may keep a few hundred rows of X to verify the rank.
    """

    def __init__(self, total: LabeledMoments, options: FitOptions, backend: str) -> None:
        self._total, self._options, self._backend = total, options, backend

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        weights: Any = None,
        *,
        degree: int = 1,
        interactions: bool = True,
        missing: str = "raise",
        backend: str = "auto",
        threads: int | None = None,
    ) -> Moments:
        """Compute the moments of any input of `gramfit.fit`, which documents the arguments.

        Raises:
            ValueError, TypeError: For an invalid input or keyword.
        """
        options = FitOptions(
            degree=degree, interactions=interactions, missing=missing, threads=threads
        )
        selected = select_backend(backend)
        roles, options = resolve_formula(
            X, ColumnRoles(y, weights), options, allows_instruments=True
        )
        source = select_source(X, roles, options, all_levels=True)
        total = LabeledMoments.from_source(source, options, selected)
        return cls(total, options, backend)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Moments:
        """Read a file from `Moments.save`, or a saved fit that was solved from moments.

        Raises:
            ValueError: If the file is damaged, has a newer format, or holds another kind of fit.
        """
        return cls(*read_moments(path), "auto")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the moments to `path` as JSON, atomically. `Moments.load` reads them.

        Raises:
            OSError: If the file cannot be written. An existing file is then unchanged.
        """
        save_moments(self._total, self._options, path)

    @property
    def n_rows(self) -> int:
        """The number of rows with a positive weight and no missing value."""
        return self._total.n_rows

    @property
    def n_dropped(self) -> int:
        """The number of rows that were left out for missing values."""
        return self._total.dropped_row_count

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns of X, x0, x1, .. for arrays, or the terms of a formula."""
        schema = self._total.schema
        return () if schema is None else tuple(term.name for term in schema.model_terms)

    @property
    def degree(self) -> int:
        """The highest polynomial degree that `solve` can fit."""
        return self._options.degree

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if self._describe_terms() != other._describe_terms():
            raise ValueError(
                f"Moments of {self._describe_terms()} and of {other._describe_terms()} cannot be "
                "added. Create both with the same options."
            )
        options = other._options if other._options.missing == "drop" else self._options
        return Moments(self._total + other._total, options, self._backend)

    def __radd__(self, other: int) -> Moments:
        """Accept the initial 0 of `sum`."""
        return self if type(other) is int and other == 0 else NotImplemented

    def solve(
        self,
        *,
        columns: Any = None,
        intercept: bool = True,
        ridge: Any = 0.0,
        lasso: Any = 0.0,
        standardize: bool = False,
        degree: int | None = None,
        interactions: bool | None = None,
        positive: bool = False,
        redundant: str = "share",
        cov: str = "classical",
        solver: str = "auto",
        backend: str | None = None,
        threads: int | None = None,
    ) -> Fit:
        """Return the Fit of all the rows. Keywords not listed here are those of `gramfit.fit`.

        Args:
            columns: The names or positions of the columns to use. The default is all.
            degree: At most that of the moments, which is the default.
            interactions, backend, threads: The defaults are those given to `Moments.of`.

        Raises:
            ValueError: If no row is active, or the model needs the rows or other terms.
        """
        stored = self._options
        options = replace(
            stored,
            intercept=intercept,
            ridge=ridge,
            lasso=lasso,
            standardize=standardize,
            degree=stored.degree if degree is None else degree,
            interactions=stored.interactions if interactions is None else interactions,
            positive=positive,
            redundant=redundant,
            cov=cov,
            solver=solver,
            threads=stored.threads if threads is None else threads,
        )
        if (schema := self._total.schema) and schema.formula and not schema.formula.has_intercept:
            options = replace(options, intercept=False)
        lacks_products = options.degree > 1 and options.interactions and not stored.interactions
        if options.degree > stored.degree or lacks_products:
            raise ValueError(
                f"These moments hold the terms of {self._describe_terms()}. For more terms, pass "
                "degree and interactions to Moments.of."
            )
        selected = select_backend(self._backend if backend is None else backend)
        return fit_moments(self._total, options, selected, columns)

    def _describe_terms(self) -> str:
        is_default = self.degree == 1 or self._options.interactions
        return f"degree={self.degree}" + ("" if is_default else " with interactions=False")

    def __repr__(self) -> str:
        shape = f"{self.n_rows:,} rows and {len(self.columns):,} columns"
        return f"<Moments of {shape}, {self._describe_terms()}>"
