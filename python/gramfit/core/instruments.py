"""What two-stage least squares adds to a Solution."""

from typing import NamedTuple

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, RealArray


class FirstStage(NamedTuple):
    """The fitted regressors as combinations of all columns, for the pass of a robust covariance."""

    moments: MomentMatrix  # of [1, regressors, instruments], under the transform of the factor
    coefficients: RealArray  # (all design columns, the regressors' design columns)


class InstrumentStatistics(NamedTuple):
    """Ratios of sums of squares. With the degrees of freedom they give the tests."""

    # What the instruments add to the first stage, over what it leaves: (endogenous terms,)
    first_stage_ratios: Float64Array
    sargan_ratios: Float64Array  # the part of Σ w r² that the instruments explain: (targets,)
    # What the first stages add to ordinary least squares, over what is then left: (targets,)
    wu_hausman_ratios: Float64Array
    instrument_rank: int  # beyond the exogenous terms
    endogenous_rank: int  # beyond the exogenous terms
    first_stage_residual_rank: int
    redundant_instruments: tuple[str, ...]
