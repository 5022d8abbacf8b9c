"""`gramfit.scaling` and `gramfit.try_learning_rates`."""

import numpy as np
import pytest

import gramfit
from descent_cases import X_BOOK, Y_BOOK


@pytest.mark.parametrize(("method", "scale"), [("std", (35 / 12) ** 0.5), ("range", 5.0)])
def test_scaling_in_any_units_and_with_a_constant_column(backend, method, scale):
    X = np.c_[X_BOOK, X_BOOK + 1.75e9, X_BOOK * 1e-170, X_BOOK * 1e170, np.full(6, 0.1)]
    actual = gramfit.scaling(X, method, backend=backend)
    np.testing.assert_allclose(actual.center, [3.5, 1.75e9 + 3.5, 3.5e-170, 3.5e170, 0.1], 1e-15)
    np.testing.assert_allclose(
        actual.scale, [scale, scale, scale * 1e-170, scale * 1e170, 1], 1e-14
    )
    expected = np.outer((X_BOOK - 3.5) / scale, [1, 1, 1, 1, 0])
    np.testing.assert_allclose(actual.apply(X), expected, 1e-14)


def test_scaling_leaves_out_missing_and_zero_weight_rows(backend):
    x = np.array([1.0, np.nan, 4.0, 1e9])
    actual = gramfit.scaling(x, "range", weights=[2, 1, 1, 0], missing="drop", backend=backend)
    assert (*actual.center, *actual.scale) == pytest.approx((2, 3))
    np.testing.assert_allclose(actual.apply([5, np.nan]), [1, np.nan])


def test_scaling_matches_frames_by_name():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X_BOOK, "b": Y_BOOK})
    actual = gramfit.scaling(frame)
    assert actual.names == ("a", "b")
    np.testing.assert_array_equal(actual.apply(frame[["b", "a"]]), actual.apply(frame))


def test_scaling_refusals(backend):
    with pytest.raises(ValueError, match="method must be"):
        gramfit.scaling(X_BOOK, "minmax")
    with pytest.raises(ValueError, match=r"X has NaN .* row 1, column 1"):
        gramfit.scaling([[1, 2], [3, np.nan]], backend=backend)
    with pytest.raises(ValueError, match="no rows"):
        gramfit.scaling(np.empty((0, 2)), backend=backend)
    with pytest.raises(ValueError, match="3 columns"):
        gramfit.scaling(X_BOOK, backend=backend).apply(np.ones((2, 3)))


def test_the_sweep_sorts_the_rates(backend):
    sweep = gramfit.try_learning_rates(X_BOOK, Y_BOOK, scaling=None, backend=backend)
    assert [trial.rate for trial in sweep.trials] == [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    statuses = [trial.status for trial in sweep.trials]
    assert statuses == ["too slow"] * 4 + ["converged"] + ["diverged"] * 4
    assert sweep.best == 0.1
    assert sweep.trials[0].cost[201] == pytest.approx(5.839509869568, rel=1e-12)
    assert sweep.trials[-1].cost[-1] > sweep.trials[-1].cost[0]
    assert repr(sweep).splitlines()[5].endswith("best")
    assert gramfit.try_learning_rates(X_BOOK, Y_BOOK, backend=backend).best == 1.0


def test_the_best_of_slow_rates_has_the_lowest_cost(backend):
    short = gramfit.try_learning_rates(X_BOOK, Y_BOOK, scaling=None, max_iter=20, backend=backend)
    assert short.best == 0.1


def test_an_unstable_rate_is_never_the_best(backend):
    # This start is on the floor of the valley, where the cost takes a while to grow.
    start = [8.6 + 9.7, 3.4 - 2.25]
    keywords = {"scaling": None, "max_iter": 2, "start": start, "backend": backend}
    sweep = gramfit.try_learning_rates(X_BOOK, Y_BOOK, [0.1, 0.13], **keywords)
    assert (np.diff(sweep.trials[1].cost) < 0).all()
    assert (sweep.trials[1].status, sweep.best) == ("diverged", 0.1)


def test_a_sweep_in_which_every_rate_diverges(backend):
    sweep = gramfit.try_learning_rates(X_BOOK * 1000, Y_BOOK, scaling=None, backend=backend)
    assert sweep.best is None
    assert "Every rate diverged" in repr(sweep)


@pytest.mark.parametrize("rates", [[], [0.1, -1], [np.nan], 0.1, "auto"])
def test_bad_rates_are_named(rates):
    with pytest.raises((ValueError, TypeError), match="rates"):
        gramfit.try_learning_rates(X_BOOK, Y_BOOK, rates)
