"""The fields of saved moments in format 1, as docs/saved-fits.md lists them."""

from dataclasses import replace

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.level_moments import LevelMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions, check_choice
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.witness import WitnessRows
from gramfit.design.labeled_moments import LabeledMoments
from gramfit.design.level_alignment import make_layout
from gramfit.inputs.schema import Schema
from gramfit.results.serialization.common_fields import (
    LEVEL_TYPES,
    decode_moment_matrix,
    decode_schema,
    encode_moment_matrix,
    encode_optional,
    encode_schema,
)
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.formula import decode_formula, encode_formula
from gramfit.results.serialization.level_moments import decode_coded_moments, encode_coded_moments

_OPTIONS = {"degree": int, "interactions": bool, "missing": str}


def encode_moments(moments: LabeledMoments, options: FitOptions) -> Json:
    return {
        "inputs": encode_optional(_encode_inputs, moments.schema),
        "options": {key: getattr(options, key) for key in _OPTIONS},
        "n_read": int(moments.read_row_count),
        "n_dropped": int(moments.dropped_row_count),
        "moments": None if moments.sums is None else _encode_sums(moments),
    }


def decode_moments(file: Fields) -> tuple[LabeledMoments, FitOptions]:
    stored = file.get_object("options")
    options = FitOptions(**{key: stored.get(key, kind) for key, kind in _OPTIONS.items()})
    schema = sums = witness = None
    if not (file.is_null("inputs") and file.is_null("moments")):
        schema = _decode_inputs(file.get_object("inputs"))
        if not file.is_null("moments"):
            sums, witness = _decode_sums(file.get_object("moments"), schema, options)
    counts = file.get_integer("n_read"), file.get_integer("n_dropped")
    file.check_all_read()
    return LabeledMoments(schema, sums, *counts, witness), options


def _encode_inputs(schema: Schema) -> Json:
    inputs = encode_schema(schema)
    if (formula := encode_formula(schema)) is not None:  # it has the declared levels
        return {**inputs, "formula": formula}
    for fields, column in zip(inputs["columns"] or (), schema.columns or (), strict=True):
        fields["declared"] = column.declared
    return inputs


def _decode_inputs(inputs: Fields) -> Schema:
    schema = decode_schema(inputs)
    if "formula" in inputs.content:
        return decode_formula(inputs.get_object("formula"), schema)
    if schema.columns is None:
        return schema
    columns = tuple(
        column
        if fields.is_null("declared")
        else column._replace(declared=fields.get_list("declared", *LEVEL_TYPES))
        for column, fields in zip(schema.columns, inputs.get_objects("columns"), strict=True)
    )
    return replace(schema, columns=columns)


def _encode_sums(moments: LabeledMoments) -> Json:
    sums, schema = moments.sums, moments.schema
    if isinstance(sums, MomentMatrix):
        witness = encode_optional(_encode_witness, sums.witness)
        return {"layout": "dense", **encode_moment_matrix(sums), "witness": witness}
    assert sums is not None
    assert schema is not None
    return {
        "layout": "levels",
        **encode_coded_moments(CodedMoments(sums, make_layout(schema))),
        "witness": encode_optional(_encode_witness, moments.witness),
        "numeric_witness": encode_optional(_encode_witness, sums.numeric.witness),
    }


def _decode_sums(
    fields: Fields, schema: Schema, options: FitOptions
) -> tuple[MomentMatrix | LevelMoments, WitnessRows | None]:
    """Return the `sums` and the `witness` of LabeledMoments."""
    check_choice("moments.layout", layout := fields.get("layout", str), ("dense", "levels"))
    terms = options.get_terms(schema.n_variables)
    if layout == "dense":
        matrix = decode_moment_matrix(fields, terms, schema.n_targets)
        return _complete_matrix(matrix, fields, "witness"), None
    coded = decode_coded_moments(fields, schema.n_variables, schema.n_targets)
    if coded.layout != make_layout(schema) or options.degree > 1:
        raise fields.make_error("columns", "does not agree with inputs and options")
    numeric = _complete_matrix(coded.levels.numeric, fields, "numeric_witness")
    return replace(coded.levels, numeric=numeric), _decode_witness(fields, "witness", terms)


def _complete_matrix(matrix: MomentMatrix, fields: Fields, witness_key: str) -> MomentMatrix:
    if not matrix.is_double_double:
        raise fields.make_error("products", "has no low part")
    return replace(matrix, witness=_decode_witness(fields, witness_key, matrix.transform.terms))


def _encode_witness(witness: WitnessRows) -> Json:
    return {
        "values": encode_array(witness.values),
        "rounding": encode_array(witness.storage_epsilon),
        "conclusive": bool(witness.is_conclusive),
    }


def _decode_witness(fields: Fields, key: str, terms: PolynomialTerms) -> WitnessRows | None:
    if fields.is_null(key):
        return None
    stored = fields.get_object(key)
    return WitnessRows(
        terms,
        stored.get_array("values", (None, terms.n_variables)),
        stored.get_array("rounding", (terms.n_variables,)),
        stored.get("conclusive", bool),
    )
