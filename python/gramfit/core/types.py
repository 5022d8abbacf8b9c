"""Array type aliases and the floating-point precisions."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
# A Float64Array or a DoubleDouble. Code that uses only operators serves both precisions.
type RealArray = Any


class Precision(Enum):
    """The arithmetic of a sum or factorization: about 16 or about 32 significant digits."""

    FLOAT64 = 1
    DOUBLE_DOUBLE = 2
