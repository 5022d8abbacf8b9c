"""The plug-in attributes through which `maketables.ETable` reads a Fit."""

import re
from functools import cached_property
from itertools import groupby
from typing import Any, cast

import numpy as np
lazy import maketables.symbols
lazy import pandas

lazy from gramfit.core.polynomial_terms import format_monomial
lazy from gramfit.results.formatting import escape_text
lazy from gramfit.results.protocol import FittedModel
lazy from gramfit.results.summary import Summary

# maketables escapes names for HTML, Word and Typst, but not for LaTeX, and a plug-in is not told
# the format. Its table of symbols does differ by format. So each special character gets an
# invisible prefix, and the pair becomes a symbol.
_MARKER = "\N{WORD JOINER}"
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "_%&$#{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MARKED_CHARACTERS = {ord(character): _MARKER + character for character in _LATEX_ESCAPES}
_LEVEL = r"\[.*?\](?=$|:)"


class ETableMixin:
    @cached_property
    def _table_model(self) -> _TableModel:
        return _TableModel(cast(FittedModel, self))

    @property
    def __maketables_coef_table__(self) -> Any:
        return self._table_model.make_coefficient_table()

    @property
    def __maketables_depvar__(self) -> str:
        return self._table_model.get_target_name()

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(self._table_model.effect_names) or None

    @property
    def __maketables_var_labels__(self) -> dict[str, str]:
        return self._table_model.make_labels()

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": self._table_model.statistics["se_type"]}

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        keys = ("N", "r2", "r2_within", "fstat_1st", "se_type", "n_clusters")
        return [key for key in keys if self._table_model.statistics.get(key) is not None]

    def __maketables_stat__(self, key: str) -> Any:
        return self._table_model.statistics.get(key)


class _TableModel:
    """The summary of a fit, under the names that maketables uses."""

    def __init__(self, fit: FittedModel) -> None:
        self._summary, self._level_90 = fit.summary(), fit.summary(0.9)
        self._rows = _name_rows(fit)
        effects = fit.solution.effects
        # maketables splits the names of effects at "+".
        names = [levels.name for levels in effects.levels] if effects else []
        self.effect_names = [name.replace("+", "\N{FULLWIDTH PLUS SIGN}") for name in names]
        self.statistics = _list_statistics(self._summary)

    def get_target_name(self) -> str:
        # An error in the table of coefficients would be reported as a missing extractor.
        if len(targets := self._summary.targets) > 1:
            raise ValueError(
                f"A column of a table holds one target, but this fit has {len(targets):,}. "
                "Fit each target alone."
            )
        return targets[0]

    def make_coefficient_table(self) -> Any:
        _register_symbols()
        summary = self._summary
        columns = {
            "b": summary.estimate,
            "se": summary.std_error,
            "t": summary.t,
            "p": summary.p_value,
            "ci95l": summary.lower,
            "ci95u": summary.upper,
            "ci90l": self._level_90.lower,
            "ci90u": self._level_90.upper,
        }
        return pandas.DataFrame(
            {key: np.atleast_2d(values)[0, list(self._rows)] for key, values in columns.items()},
            pandas.Index(list(self._rows.values()), name="Coefficient"),
        )

    def make_labels(self) -> dict[str, str]:
        """Return a marked label for each name, or part of one, that has a special character."""
        names = {*self._summary.targets, *self.effect_names}
        for name in self._rows.values():
            # maketables looks up the factors of an interaction, each without its level.
            names |= {name, *name.split(":"), *re.split(rf"{_LEVEL}:?|:(?![^(]*\))", name)}
        defaults = maketables.MTable.DEFAULT_LABELS
        return {n: _mark(n) for n in names if n not in defaults and _mark(n) != n}


def _name_rows(fit: FittedModel) -> dict[int, str]:
    """Return the name in the table for each position in `theta` that gets a row.

    Levels are marked here, since no label applies to them. The rest of a name stays as keep= and
    labels= expect it.
    """
    variables, terms = list(fit.schema.variables), fit.solution.transform.terms
    for term in fit.schema.model_terms:
        is_ambiguous = re.search(r"\[|::|C\(", term.name.removeprefix("C("))
        for index in term.variables:
            name = variables[index]
            if is_ambiguous and name == term.name:  # the last marker keeps it from being a level
                variables[index] = _mark(name) + _MARKER
            else:
                variables[index] = re.sub(_LEVEL, lambda level: _mark(level[0]), name)
    rows, repeated = (
        {0: "Intercept"} if fit.options.intercept else {},
        fit.schema.find_repeated_terms(terms),
    )
    for index, monomial in enumerate(terms.monomials[1:]):
        if index not in repeated:
            powers = (format_monomial(list(group), variables) for _, group in groupby(monomial))
            rows[index + fit.options.intercept] = ":".join(powers)
    return rows


def _list_statistics(summary: Summary) -> dict[str, Any]:
    fields = {
        "r2": summary.r2,
        "adj_r2": summary.adjusted_r2,
        "r2_within": summary.within_r2,
        "rmse": summary.residual_sd,
        "fvalue": summary.f_statistic,
        "f_pvalue": summary.f_p_value,
        "ll": summary.log_likelihood,
        "aic": summary.aic,
        "bic": summary.bic,
        "fstat_1st": min(summary.first_stage_f.values()) if summary.first_stage_f else None,
    }
    kind = "clustered" if summary.cov == "cluster" else summary.cov
    return {
        key: float(np.ravel(value)[0]) for key, value in fields.items() if value is not None
    } | {
        "N": summary.n_rows,
        "df_model": summary.df_model,
        "df_resid": summary.df_residual,
        "se_type": kind if summary.lags is None else f"{kind} (L={summary.lags})",
        "n_clusters": " × ".join(f"{count:,}" for count in summary.cluster_counts) or None,
    }


def _mark(text: str) -> str:
    return escape_text(text.replace(_MARKER, "")).translate(_MARKED_CHARACTERS)


def _register_symbols() -> None:
    symbols = maketables.symbols.SYMBOLS
    for character, escape in _LATEX_ESCAPES.items():
        symbols.setdefault(_MARKER + character, {"tex": escape})
    symbols.setdefault(_MARKER, dict.fromkeys(("tex", "typst", "html", "docx", "plain"), ""))
