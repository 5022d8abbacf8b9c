import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn
from sklearn import linear_model
from sklearn.datasets import load_diabetes
from sklearn.exceptions import SkipTestWarning
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils import estimator_checks

from gramfit.sklearn import ElasticNet, ElasticNetCV, Lasso, LassoCV, Ridge, RidgeCV

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 6)) + rng.normal(size=(60, 1)) + 2
Y = X[:, :3] @ rng.normal(size=(3, 3)) + rng.normal(size=(60, 3)) * [1, 0.1, 9] + 4
y, WEIGHTS = Y[:, 0], rng.uniform(0.5, 2, 60)
ZERO_WEIGHTS = WEIGHTS * (np.arange(60) % 7 > 0)
ESTIMATORS = [Lasso, ElasticNet, RidgeCV, LassoCV, ElasticNetCV]
PRECISE = {"tol": 1e-14, "max_iter": 100_000}


def assert_same_attributes(kind, parameters, *arguments, **metadata):
    """Compare every fitted attribute with that of scikit-learn's estimator, run to convergence."""
    reference = getattr(linear_model, kind.__name__)(
        **parameters, **({} if kind is RidgeCV else PRECISE)
    )
    expected = reference.fit(*arguments, **metadata)
    actual = kind(**parameters).fit(*arguments, **metadata)
    for name, value in vars(expected).items():
        if name.endswith("_"):
            assert np.shape(getattr(actual, name)) == np.shape(value), name
            if name != "n_iter_":
                np.testing.assert_allclose(getattr(actual, name), value, 1e-7, 1e-8, err_msg=name)
    predictions = actual.predict(arguments[0]), expected.predict(arguments[0])
    np.testing.assert_allclose(*predictions, rtol=1e-7, atol=1e-8, strict=True)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_check_estimator(kind):
    model = kind(alphas=5, cv=3) if kind in (LassoCV, ElasticNetCV) else kind()
    with warnings.catch_warnings(action="ignore", category=SkipTestWarning):
        results = estimator_checks.check_estimator(model)
    assert sum(result["status"] == "passed" for result in results) > 50
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, model)
    assert (
        getattr(linear_model, kind.__name__)().get_params().items() <= kind().get_params().items()
    )


def test_penalty_scales(backend):
    x = np.tile([-1.0, 1.0], 4)[:, None]
    for kind, parameters, slope in (
        (Ridge, {}, 16 / 9),
        (ElasticNet, {"l1_ratio": 0}, 1),
        (ElasticNet, {}, 1),
        (Lasso, {}, 1),
    ):
        model = kind(alpha=1, backend=backend, **parameters).fit(x, 100 + 2 * x[:, 0])
        np.testing.assert_allclose([model.intercept_, *model.coef_], [100, slope], rtol=1e-14)


@pytest.mark.parametrize("kind", [Lasso, ElasticNet])
@pytest.mark.parametrize("parameters", [{}, {"fit_intercept": False}, {"positive": True}], ids=str)
@pytest.mark.parametrize("target", [y, Y[:, :1], Y], ids=["flat", "column", "three"])
@pytest.mark.parametrize("weights", [None, ZERO_WEIGHTS, 3.0], ids=["plain", "weights", "scalar"])
def test_one_penalty(kind, parameters, target, weights):
    assert_same_attributes(kind, {"alpha": 0.1, **parameters}, X, target, weights)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (LassoCV, {"alphas": 20}),
        (LassoCV, {"alphas": 8, "eps": 0.05, "positive": True, "cv": TimeSeriesSplit(3)}),
        (LassoCV, {"alphas": [0.1, 1, 0.01], "cv": KFold(3, shuffle=True, random_state=0)}),
        (ElasticNetCV, {"alphas": 20, "fit_intercept": False}),
        (ElasticNetCV, {"alphas": 8, "l1_ratio": [0.1, 0.7, 1]}),
        (ElasticNetCV, {"alphas": [0.1, 1, 0.01], "l1_ratio": [0, 0.5]}),
    ],
)
@pytest.mark.parametrize("weights", [None, ZERO_WEIGHTS], ids=["plain", "weights"])
@pytest.mark.filterwarnings("ignore:.*(converge|regularization)")
def test_path_search(kind, parameters, weights):
    assert_same_attributes(kind, parameters, X, y, weights)
    if "positive" in parameters:  # no term enters for y, but some do for -y
        assert_same_attributes(kind, parameters, X, -y, weights)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.filterwarnings("ignore:.*(converge|regularization)")
def test_path_search_on_wide_data(convert):
    values = np.random.default_rng(1).normal(size=(30, 600))
    parameters = {"alphas": [2.0, 0.5], "l1_ratio": [0, 0.5, 1], "cv": 2}
    assert_same_attributes(ElasticNetCV, parameters, convert(values), 3 * values[:, 0] + y[:30])


@pytest.mark.parametrize(
    "parameters",
    [
        {"store_cv_results": True},
        {"store_cv_results": True, "alpha_per_target": True, "fit_intercept": False},
        {"store_cv_results": True, "scoring": "neg_mean_absolute_error"},
        {"scoring": "r2"},
        {"cv": 3},
        {"cv": TimeSeriesSplit(3), "scoring": "neg_mean_squared_error"},
        {"cv": 2, "scoring": "neg_mean_absolute_error"},
    ],
    ids=str,
)
@pytest.mark.parametrize("target", [y, Y], ids=["flat", "three"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weights"])
def test_ridge_search(parameters, target, weights):
    assert_same_attributes(RidgeCV, {"alphas": [10, 0.01, 300], **parameters}, X, target, weights)


def test_ridge_search_with_zero_weights_and_one_column_of_targets():
    assert_same_attributes(RidgeCV, {"store_cv_results": True}, X, Y[:, :1], ZERO_WEIGHTS)
    assert_same_attributes(RidgeCV, {"cv": 3}, X, y, ZERO_WEIGHTS)
    assert_same_attributes(RidgeCV, {"scoring": "r2", "alpha_per_target": True}, X, Y)
    model = RidgeCV([2.0], scoring="r2", store_cv_results=True).fit(X, y, ZERO_WEIGHTS)
    np.testing.assert_allclose(model.cv_results_[::7, 0], model.predict(X)[::7])


@pytest.mark.parametrize("kind", [RidgeCV, LassoCV])
def test_groups_are_routed_to_the_splitter(kind):
    parameters = {"cv": GroupKFold(3), "alphas": [0.01, 1.0]}
    with sklearn.config_context(enable_metadata_routing=True):
        assert_same_attributes(kind, parameters, X, y, groups=np.arange(60) % 5)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_degree_and_frames(kind):
    frame, target = load_diabetes(return_X_y=True, as_frame=True)
    frame = 20 * frame[["bmi", "s5"]]
    model = kind(degree=2).fit(frame, target)
    expected = kind().fit(PolynomialFeatures(2, include_bias=False).fit_transform(frame), target)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert model.result_.names[:2] == ("bmi", "s5")


@pytest.mark.parametrize("kind", [Ridge, Lasso, RidgeCV, LassoCV])
def test_the_dok_format_is_not_read_as_a_dict(kind):
    model = kind().fit(scipy.sparse.dok_array(X), y)
    np.testing.assert_allclose(model.coef_, kind().fit(X, y).coef_, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ElasticNetCV(l1_ratio=0), "l1_ratio=0"),
        (ElasticNetCV(l1_ratio=[0.5, 2]), "l1_ratio must be"),
        (LassoCV(alphas=[1, -1]), r"alphas\[1\]"),
        (LassoCV(cv=61), "n_splits=61"),
        (RidgeCV([1, 0]), r"alphas\[1\]"),
        (RidgeCV([]), "alphas is empty"),
        (RidgeCV(cv=3, store_cv_results=True), "incompatible"),
    ],
    ids=str,
)
def test_invalid_parameters_leave_the_estimator_unfitted(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    assert not [name for name in vars(model) if name.endswith("_")]


ARRAY_API_PROGRAM = """
import array_api_strict as xp, numpy as np, sklearn, gramfit.sklearn
from sklearn.utils import estimator_checks, get_tags

rng = np.random.default_rng(0)
X, y, weights = rng.normal(size=(30, 3)), rng.normal(size=30), rng.uniform(1, 2, 30)
for name in gramfit.sklearn.__all__:
    kind = getattr(gramfit.sklearn, name)
    expected = kind().fit(X, y, weights).predict(X)
    is_supported = get_tags(kind()).array_api_support
    with sklearn.config_context(array_api_dispatch=True):
        for target in y, xp.asarray(y):
            model = kind().fit(xp.asarray(X), target, xp.asarray(weights))
            actual = model.predict(xp.asarray(X))
            assert isinstance(actual, np.ndarray) != is_supported, name
            assert (np.from_dlpack(actual) == expected).all(), name
        assert (kind().fit(X, xp.asarray(y), weights).predict(X) == expected).all(), name
    if is_supported:
        estimator_checks.check_array_api_input_and_values(name, kind(), "array_api_strict")
"""


def test_array_api_dispatch():
    pytest.importorskip("array_api_strict")
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}  # SciPy reads it on import
    command = [sys.executable, "-c", ARRAY_API_PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
