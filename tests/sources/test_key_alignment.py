"""Label keys match by value across batches, whatever their dtypes."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gramfit.inputs.key_alignment import align_keys

DAYS = np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "M8[D]")
PARIS_DAYS = pd.DatetimeIndex(DAYS, tz="UTC").tz_convert("Europe/Paris")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.array([1, 2], "i1"), np.array([2.0, 2.5])),
        (np.array([False, True]), np.array([1, 2])),
        (np.array([2**53 + 1, 5]), np.array([5.0, 2.0**53])),
        (np.array([-1, 2**62 + 1]), np.array([2**62 + 1, 2**62], "u8")),
        (np.array([Decimal(1), Decimal(2)]), np.array([2, 3])),
        (np.array(["a", "b"]), np.array(["b", "long"], object)),
        (np.array(["a", "b"], "T"), np.array(["b", "long"])),
        (DAYS[:2].astype("M8[ns]"), DAYS[1:].astype("M8[us]")),
        (DAYS[:2].astype(object), DAYS[1:].astype("M8[s]")),
        (PARIS_DAYS[:2].to_numpy(object), DAYS[1:].astype("M8[ns]")),
        (np.array([1, 2], "m8[s]"), np.array([datetime.timedelta(seconds=s) for s in (2, 3)])),
    ],
)
def test_only_equal_keys_match(first, second):
    keys, (left, empty, right) = align_keys([first, np.empty(0), second], "clusters")
    assert (len(keys), len(empty)) == (3, 0)
    assert left[1] == right[0]
    assert sorted([*left, right[1]]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.array([7]), np.array(["007"], object), "numbers such as '7' and text such as '007'"),
        (DAYS, np.array([1]), "dates .* and numbers"),
        (np.array(["9999-01-01"], "M8[s]"), DAYS.astype("M8[ns]"), "outside the range"),
    ],
)
def test_incomparable_keys_are_refused(first, second, message):
    with pytest.raises(ValueError, match=f"clusters holds .*{message}"):
        align_keys([first, second], "clusters")
