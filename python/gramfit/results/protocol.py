"""What the mixins of Fit read from it."""

from typing import Protocol

from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.inference.protocol import Inference, RobustCovariance
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.results.summary import Summary


class FittedModel(Protocol):
    """See Fit for each member."""

    options: FitOptions
    schema: Schema
    robust_covariance: RobustCovariance | None

    @property
    def solution(self) -> Solution: ...

    @property
    def theta(self) -> Float64Array: ...

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def loaded_backend(self) -> Backend: ...

    def summary(self, level: float = 0.95) -> Summary: ...

    def make_inference(self) -> Inference: ...
