from typing import Any

import numpy as np
from numpy.typing import NDArray

type Codes = NDArray[np.int32]
type EncodedText = tuple[NDArray[np.object_], Codes, int]

def encode_text(column: Any, threads: int | None, /) -> EncodedText | None: ...
def encode_array(values: NDArray[Any], threads: int | None, /) -> tuple[NDArray[Any], Codes]: ...
def read_columns(
    columns: list[Any], allows_copy: bool, encodes_text: bool, threads: int | None, /
) -> list[NDArray[Any] | EncodedText | None]: ...
