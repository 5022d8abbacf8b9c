"""A formula and its state as plain data. Expressions are compiled again, against the allow-list."""

from collections.abc import Sequence

import numpy as np

from gramfit.inputs.baselines import Baselines
from gramfit.inputs.formula.compiler import compile_factor
from gramfit.inputs.formula.schema import FormulaSchema
from gramfit.inputs.formula.terms import (
    MAX_FACTOR_COUNT,
    MAX_TERM_COUNT,
    Expression,
    Formula,
    Kind,
    Role,
    Term,
)
from gramfit.inputs.schema import FrameColumn, Schema
from gramfit.results.serialization.common_fields import LEVEL_TYPES
from gramfit.results.serialization.fields import Fields, Json
from gramfit.results.serialization.section import FitParts, Section

_BASELINES = {None: None} | {rule.name.lower(): rule for rule in Baselines}


def encode_formula(schema: Schema) -> Json | None:
    """Return the fields of the formula of `schema`, or None if it has none."""
    if not isinstance(schema, FormulaSchema):
        return None
    formula = schema.formula
    return {
        "text": formula.text,
        "targets": [expression.text for expression in formula.targets],
        "factors": [{"name": f.name, "expression": f.text} for f in formula.factors],
        "terms": [{"factors": term.factors, "role": term.role.value} for term in formula.terms],
        "intercept": formula.has_intercept,
        "effects": [{"columns": names} for names in formula.effects],
        "states": [{"expression": text, "values": state} for text, state in formula.states],
        "levels": [{"levels": c.levels, "declared": c.declared} for c in schema.factors],
        "baselines": schema.baseline_rule and schema.baseline_rule.name.lower(),
    }


def decode_formula(fields: Fields, stored: Schema) -> FormulaSchema:
    """Return `stored` with the formula in `fields`, or raise a ValueError if they disagree."""
    factors = tuple(
        compile_factor(each.get("expression", str))[0]._replace(name=each.get("name", str))
        for each in fields.get_objects("factors")
    )
    formula = Formula(
        fields.get("text", str),
        tuple(map(_compile_target, fields.get_list("targets", str))),
        factors,
        tuple(_decode_term(each, len(factors)) for each in fields.get_objects("terms")),
        fields.get("intercept", bool),
        tuple(each.get_list("columns", str) for each in fields.get_objects("effects")),
        tuple(
            (each.get("expression", str), tuple(map(float, each.get_list("values", float, int))))
            for each in fields.get_objects("states")
        ),
    )
    _check_formula(formula, fields, stored)
    names = [*(factor.name for factor in factors), *formula.interactions]
    if len(set(names)) < len(names) or len(names) != len(fields.get_objects("levels")):
        raise fields.make_error("levels", "does not agree with the factors and terms")
    columns = list(map(_decode_column, names, fields.get_objects("levels"), strict=True))
    for factor, column in zip(factors, columns, strict=False):
        can_be_categorical = factor.is_declared_categorical or factor.expression.kind is Kind.COLUMN
        if not can_be_categorical if column.levels is not None else factor.is_declared_categorical:
            raise fields.make_error("levels", f"does not agree with {factor.text}")
    if (rule := fields.get("baselines", str, None)) not in _BASELINES:
        raise fields.make_error("baselines", f"is unknown: {rule!r}")
    try:
        schema = FormulaSchema.from_schema(stored, formula, columns, _BASELINES[rule])
    except LookupError:
        raise fields.make_error("levels", "has a cell that is not made of levels") from None
    if _list_columns(schema.columns) != _list_columns(stored.columns):
        raise fields.make_error("terms", "does not agree with the columns of the inputs")
    return schema


def _compile_target(text: str) -> Expression:
    factor, _ = compile_factor(text)
    if factor.is_declared_categorical or factor.expression.basis_size:
        raise ValueError(f"the target {text} is not one column of numbers")
    return factor.expression


def _decode_term(fields: Fields, factor_count: int) -> Term:
    indices = tuple(fields.get_integers("factors", None, 0, factor_count - 1).tolist())
    if not 0 < len(set(indices)) == len(indices) <= MAX_FACTOR_COUNT:
        raise fields.make_error("factors", f"must have 1 to {MAX_FACTOR_COUNT} distinct entries")
    return Term(indices, Role(fields.get("role", str)))


def _decode_column(name: str, fields: Fields) -> FrameColumn:
    levels, declared = (
        None if fields.is_null(key) else fields.get_list(key, *LEVEL_TYPES)
        for key in ("levels", "declared")
    )
    return FrameColumn(name, levels, declared=declared)


def _check_formula(formula: Formula, fields: Fields, stored: Schema) -> None:
    if len(formula.terms) > MAX_TERM_COUNT:
        raise fields.make_error("terms", f"has more than {MAX_TERM_COUNT:,} entries")
    if tuple(target.label for target in formula.targets) != stored.targets:
        raise fields.make_error("targets", "does not agree with the targets of the inputs")
    if formula.select_terms(range(len(formula.terms))) != formula:
        raise fields.make_error("terms", "does not use every factor and every state in order")
    states = dict(formula.states)
    for node in (node for each in formula.iterate_expressions() for node in each.nodes):
        if node.transform is None or node.transform.get_fixed_state() is not None:
            is_valid = node.text not in states
        else:
            state = states.get(node.text, ())
            is_valid = bool(np.isfinite(state).all()) and node.transform.is_valid_state(state)
        if not is_valid:
            raise fields.make_error("states", f"is invalid for {node.text}")


def _list_columns(columns: Sequence[FrameColumn] | None) -> list[tuple[object, ...]] | None:
    """Return what the common fields store of `columns`."""
    return None if columns is None else [(c.name, c.levels, c.baseline) for c in columns]


def _extract_formula(parts: FitParts) -> tuple[Json, FitParts] | None:
    fields = encode_formula(parts.schema)
    return None if fields is None else (fields, parts)


def _restore_formula(fields: Fields, parts: FitParts) -> FitParts:
    return parts._replace(schema=decode_formula(fields, parts.schema))


SECTION = Section("formula", _extract_formula, _restore_formula)
