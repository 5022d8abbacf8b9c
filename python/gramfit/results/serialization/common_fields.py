"""The fields of every saved fit, and all of format 1, as docs/saved-fits.md lists them.

Every later release must read these, so each field is named here and none follows a class layout.
"""

from collections.abc import Callable
from typing import Any

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import COVARIANCES, FitOptions, check_choice
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.solution import CholeskyFactor, FitMetrics, History, Solution
from gramfit.inference.protocol import RobustCovariance
from gramfit.inputs.schema import FrameColumn, Schema
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.section import FitParts
from gramfit.solvers.gradient_descent.settings import GradientDescent

_OPTIONS = {
    "intercept": (bool,),
    "ridge": (float, int),
    "degree": (int,),
    "interactions": (bool,),
    "positive": (bool,),
    "missing": (str,),
    "redundant": (str,),
    "cov": (str,),
    "threads": (int, None),
}
COMMON_OPTIONS = (*_OPTIONS, "solver")
_GRADIENT_DESCENT = {
    "learning_rate": (float, int, str),
    "scaling": (str, None),
    "max_iter": (int,),
    "tol": (float, int, None),
    "cost_tol": (float, int, None),
    "start": (list, None),
    "progress": (bool,),
    "route": (str,),
}
LEVEL_TYPES = (str, int, float, bool)
_MAX_EXPONENT = 2200  # twice the range of float64


def encode_common_fields(parts: FitParts) -> Json:
    solution, options, schema, backend, robust = parts
    return {
        "inputs": encode_schema(schema),
        "options": _encode_options(options),
        "theta": encode_array(solution.theta),
        "outcome": {
            "solver": solution.solver,
            "backend": backend,
            "n_rows": int(solution.n_rows),
            "converged": bool(solution.converged),
            "iterations": int(solution.iterations),
            "rank": encode_optional(int, solution.rank),
            "redundant": [int(term) for term in solution.redundant],
            "relations": encode_optional(encode_array, solution.null_vectors),
            "cost": encode_array(solution.metrics.cost),
            "r2": encode_array(solution.metrics.r2),
            "r2_centered": solution.is_r2_centered,
            "n_dropped": int(solution.dropped_row_count),
            "residual_norm": encode_array(solution.metrics.residual_norm),
        },
        "predictor": {
            "basis": _encode_transform(solution.transform),
            "coefficients": encode_array(solution.transformed_coefficients),
        },
        "moments": encode_optional(encode_moment_matrix, solution.moments),
        "factor": encode_optional(_encode_factor, solution.factor),
        "robust": encode_optional(_encode_robust, robust),
        "history": encode_optional(_encode_history, solution.history),
    }


def decode_common_fields(file: Fields) -> FitParts:
    schema, options = (
        decode_schema(file.get_object("inputs")),
        _decode_options(file.get_object("options")),
    )
    terms, targets = options.get_terms(schema.n_variables), schema.n_targets
    size = 1 + terms.count
    theta = file.get_array("theta", (size, targets))
    outcome, predictor = file.get_object("outcome"), file.get_object("predictor")
    redundant = outcome.get_integers("redundant", None, 0, terms.count - 1)

    def decode_optional[Part](key: str, decode: Callable[..., Part], *context: Any) -> Part | None:
        return None if file.is_null(key) else decode(file.get_object(key), *context)

    solution = Solution(
        theta=theta,
        transform=_decode_transform(predictor, terms, targets),
        transformed_coefficients=predictor.get_array("coefficients", (size, targets)),
        metrics=FitMetrics(
            cost=outcome.get_array("cost", (targets,), finite=False),
            r2=outcome.get_array("r2", (targets,), finite=False),
            residual_norm=outcome.get_array("residual_norm", (targets,), finite=False),
        ),
        n_rows=outcome.get_integer("n_rows", minimum=1),
        solver=outcome.get("solver", str),
        rank=None if outcome.is_null("rank") else outcome.get_integer("rank", maximum=terms.count),
        redundant=tuple(redundant.tolist()),
        null_vectors=None
        if outcome.is_null("relations")
        else outcome.get_array("relations", (size, None), finite=False),
        moments=decode_optional("moments", decode_moment_matrix, terms, targets),
        factor=decode_optional("factor", _decode_factor, terms, targets),
        converged=outcome.get("converged", bool),
        iterations=outcome.get_integer("iterations"),
        history=decode_optional(
            "history", _decode_history, schema, terms.count + options.intercept
        ),
        # Version 0.1.0 did not write these two.
        is_r2_centered="r2_centered" in outcome.content and outcome.get("r2_centered", bool),
        dropped_row_count=outcome.get_integer("n_dropped") if "n_dropped" in outcome.content else 0,
    )
    robust = decode_optional("robust", _decode_robust, solution)
    return FitParts(solution, options, schema, outcome.get("backend", str), robust)


def encode_optional(encode: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else encode(value)


def encode_schema(schema: Schema) -> Json:
    def encode_column(column: FrameColumn) -> Json:
        if column.levels is None:
            return {"name": column.name, "levels": None}
        return {"name": column.name, "levels": column.levels, "baseline": bool(column.baseline)}

    return {
        "n_variables": int(schema.n_variables),
        "n_targets": int(schema.n_targets),
        "single_target": bool(schema.single_target),
        "columns": None if schema.columns is None else list(map(encode_column, schema.columns)),
        "targets": schema.targets,
        "weight_column": schema.weight_column,
        **({"auxiliary_columns": schema.auxiliary_columns} if schema.auxiliary_columns else {}),
    }


def decode_schema(inputs: Fields) -> Schema:
    def decode_column(column: Fields) -> FrameColumn:
        name = column.get("name", str)
        if column.is_null("levels"):
            return FrameColumn(name)
        return FrameColumn(
            name, column.get_list("levels", *LEVEL_TYPES), column.get("baseline", bool)
        )

    columns = None if inputs.is_null("columns") else inputs.get_objects("columns")
    schema = Schema(
        inputs.get_integer("n_variables"),
        inputs.get_integer("n_targets", minimum=1),
        inputs.get("single_target", bool),
        None if columns is None else tuple(map(decode_column, columns)),
        None if inputs.is_null("targets") else inputs.get_list("targets", str),
        # Version 0.1.0 did not write this.
        inputs.get("weight_column", str, None) if "weight_column" in inputs.content else None,
        auxiliary_columns=(
            inputs.get_list("auxiliary_columns", str)
            if "auxiliary_columns" in inputs.content
            else ()
        ),
    )
    if columns is not None and len(schema.variables) != schema.n_variables:
        raise inputs.make_error("columns", "does not agree with n_variables")
    if schema.targets is not None and len(schema.targets) != schema.n_targets:
        raise inputs.make_error("targets", "does not agree with n_targets")
    if schema.single_target and schema.n_targets > 1:
        raise inputs.make_error("single_target", "does not agree with n_targets")
    return schema


def _encode_options(options: FitOptions) -> Json:
    solver: Any = options.solver
    if not isinstance(solver, str):
        solver = {key: getattr(solver, key) for key in _GRADIENT_DESCENT}
    return {**{key: getattr(options, key) for key in _OPTIONS}, "solver": solver}


def _decode_options(options: Fields) -> FitOptions:
    solver = options.get("solver", str, dict)
    if not isinstance(solver, str):
        solver = GradientDescent(**_get_values(options.get_object("solver"), _GRADIENT_DESCENT))
    return FitOptions(**_get_values(options, _OPTIONS), solver=solver)


def _get_values(fields: Fields, types: dict[str, Any]) -> Json:
    return {key: fields.get(key, *allowed) for key, allowed in types.items()}


def _encode_transform(transform: ColumnTransform) -> Json:
    return {
        "shift": encode_array(transform.shift),
        "exponent": transform.exponent.tolist(),
        "weight_exponent": int(transform.weight_exponent),
    }


def _decode_transform(parent: Fields, terms: PolynomialTerms, targets: int) -> ColumnTransform:
    transform, columns = parent.get_object("basis"), terms.n_variables + targets
    return ColumnTransform(
        terms,
        transform.get_array("shift", (columns,)),
        transform.get_integers("exponent", columns, -_MAX_EXPONENT, _MAX_EXPONENT),
        transform.get_integer("weight_exponent", -_MAX_EXPONENT, _MAX_EXPONENT),
    )


def encode_moment_matrix(moments: MomentMatrix) -> Json:
    return {
        "basis": _encode_transform(moments.transform),
        "products": encode_array(moments.products),
        "squares": encode_array(moments.squares),
        "n_rows": int(moments.n_rows),
        "heaviest": float(moments.max_weight),
        "log_weights": float(moments.log_weights),
        "rounding": encode_array(moments.storage_epsilon),
    }


def decode_moment_matrix(moments: Fields, terms: PolynomialTerms, targets: int) -> MomentMatrix:
    size = 1 + terms.count
    products = moments.get_real_array("products", (size, size + targets))
    squares = moments.get_real_array("squares", (targets,))
    if isinstance(products, DoubleDouble) != isinstance(squares, DoubleDouble):
        raise moments.make_error("squares", "differs in precision from products")
    return MomentMatrix(
        transform=_decode_transform(moments, terms, targets),
        products=products,
        squares=squares,
        n_rows=moments.get_integer("n_rows", minimum=1),
        max_weight=float(moments.get("heaviest", float, int)),
        storage_epsilon=moments.get_array("rounding", (terms.n_variables,)),
        log_weights=float(moments.get("log_weights", float, int)),
    )


def _encode_factor(factor: CholeskyFactor) -> Json:
    return {"basis": _encode_transform(factor.transform), "upper": encode_array(factor.matrix)}


def _decode_factor(factor: Fields, terms: PolynomialTerms, targets: int) -> CholeskyFactor:
    size = 1 + terms.count
    return CholeskyFactor(
        _decode_transform(factor, terms, targets), factor.get_real_array("upper", (size, size))
    )


def _encode_robust(robust: RobustCovariance) -> Json:
    return {
        "kind": robust.kind,
        "root": encode_array(robust.root),
        "blind": encode_array(robust.unit_leverage_rows),
        "n_clusters": int(robust.cluster_count),
    }


def _decode_robust(robust: Fields, solution: Solution) -> RobustCovariance:
    kind, factor = robust.get("kind", str), solution.factor
    check_choice("robust.kind", kind, (*COVARIANCES[1:], "cluster"))
    kept = None if factor is None else int((to_float64(factor.matrix).diagonal() != 0).sum())
    root = robust.get_array("root", (solution.transform.n_targets, kept, kept), finite=False)
    unit_leverage_rows = robust.get_array("blind", (None, root.shape[2]))
    cluster_count = robust.get_integer("n_clusters")
    test_df = cluster_count - 1 if cluster_count else solution.n_rows - root.shape[2]
    return RobustCovariance(kind, root, unit_leverage_rows, test_df, cluster_count)


def _encode_history(history: History) -> Json:
    return {
        "steps": history.steps.tolist(),
        "cost": encode_array(history.cost),
        "theta": encode_array(history.theta),
    }


def _decode_history(history: Fields, schema: Schema, length: int) -> History:
    steps = history.get_integers("steps", None, 0, 2**63 - 1)
    shape = (len(steps),) if schema.single_target else (len(steps), schema.n_targets)
    return History(
        history.get_array("cost", shape, finite=False),
        history.get_array("theta", (*shape, length), finite=False),
        steps,
    )
