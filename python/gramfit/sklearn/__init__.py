"""scikit-learn's linear estimators, solved by gramfit."""

from gramfit.core.errors import import_extra

import_extra("sklearn", "sklearn")

from gramfit.sklearn.elastic_net import ElasticNet, Lasso  # noqa: E402
from gramfit.sklearn.elastic_net_cv import ElasticNetCV, LassoCV  # noqa: E402
from gramfit.sklearn.least_squares import LinearRegression, Ridge  # noqa: E402
from gramfit.sklearn.ridge_cv import RidgeCV  # noqa: E402

__all__ = ["ElasticNet", "ElasticNetCV", "Lasso", "LassoCV", "LinearRegression", "Ridge", "RidgeCV"]
