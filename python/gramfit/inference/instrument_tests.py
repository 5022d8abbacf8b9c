"""The tests of a fit with instruments. They assume independent errors of equal variance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from gramfit.core.instruments import InstrumentStatistics
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.inputs.schema import format_list

_WEAK_INSTRUMENT_F = 10.0  # the rule of thumb of Staiger and Stock


class SpecificationTest(NamedTuple):
    """A test of a model's assumptions. After a 2-D y, it has a statistic for each target.

    Attributes:
        statistic: χ² or F.
        df: One number for χ². For F, those of the numerator and the denominator.
        p_value: The probability of a larger statistic if the assumption holds.
    """

    statistic: float | Float64Array
    df: int | tuple[int, int]
    p_value: float | Float64Array


def summarize_instruments(
    solution: Solution, names: Sequence[str], single_target: bool
) -> tuple[dict[str, object], tuple[str, ...]]:
    """Return the fields and the notes that instruments add to a Summary of the terms `names`."""
    statistics, residual_df = solution.instrument_statistics, solution.residual_df
    assert statistics is not None
    values = _compute_first_stage_f(statistics, residual_df).tolist()
    first_stage_f = dict(zip(names[-len(values) :], values, strict=True))
    tests = {
        "sargan": _compute_sargan(statistics, solution.n_rows),
        "wu_hausman": _compute_wu_hausman(statistics, residual_df),
    }
    fields: dict[str, object] = {"first_stage_f": first_stage_f}
    for name, test in tests.items():
        if test is not None and single_target:
            statistic, p_value = np.concatenate([test.statistic, test.p_value]).tolist()
            test = SpecificationTest(statistic, test.df, p_value)
        fields[name] = test
    notes = []
    if weak := [name for name, value in first_stage_f.items() if value < _WEAK_INSTRUMENT_F]:
        notes.append(
            f"The first-stage F of {format_list(weak)} is below {_WEAK_INSTRUMENT_F:g}: the "
            "instruments are weak, so estimates and tests are unreliable."
        )
    if statistics.redundant_instruments:
        listed = format_list(statistics.redundant_instruments)
        notes.append(f"These instruments are redundant, and were left out: {listed}.")
    return fields, tuple(notes)


def _compute_first_stage_f(statistics: InstrumentStatistics, residual_df: int) -> Float64Array:
    """Return the F of the excluded instruments in the first stage of each endogenous term."""
    df = residual_df + statistics.endogenous_rank - statistics.instrument_rank
    scale = df / statistics.instrument_rank if df > 0 and statistics.instrument_rank else np.nan
    return statistics.first_stage_ratios * scale


def _compute_sargan(statistics: InstrumentStatistics, row_count: int) -> SpecificationTest | None:
    """Return n R² of the residuals on the instruments, or None if none of them is in excess."""
    if not (df := statistics.instrument_rank - statistics.endogenous_rank):
        return None
    values = row_count * statistics.sargan_ratios
    return SpecificationTest(values, df, special.chdtrc(df, values))


def _compute_wu_hausman(
    statistics: InstrumentStatistics, residual_df: int
) -> SpecificationTest | None:
    """Return the F of the first-stage residuals as added regressors, or None if there is none."""
    count = statistics.first_stage_residual_rank
    if not 0 < count < residual_df:
        return None
    values = statistics.wu_hausman_ratios * (residual_df - count) / count
    df = count, residual_df - count
    return SpecificationTest(values, df, special.fdtrc(*df, values))
