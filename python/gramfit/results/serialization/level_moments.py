"""Moments by level, as fields whose size is proportional to the levels and their combinations."""

from itertools import combinations, pairwise

import numpy as np

from gramfit.core.coded_layout import CodedLayout, CodedMoments, DummyRange
from gramfit.core.cross_tabulation import CrossTabulation
from gramfit.core.double_double import DoubleDouble
from gramfit.core.level_moments import LevelMoments
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import RealArray
from gramfit.results.serialization.common_fields import decode_moment_matrix, encode_moment_matrix
from gramfit.results.serialization.fields import Fields, Json, Shape, encode_array


def encode_coded_moments(coded: CodedMoments) -> Json:
    """Return the fields of `coded`, without its witness rows."""
    levels, layout = coded
    columns = zip(layout.ranges, levels.sums, levels.row_counts, strict=True)
    return {
        "numeric": encode_moment_matrix(levels.numeric),
        "columns": [
            {
                "start": int(dummies.start),
                "stop": int(dummies.stop),
                "baseline": bool(dummies.has_baseline),
                "sums": encode_array(sums),
                "n_rows": row_counts.tolist(),
            }
            for dummies, sums, row_counts in columns
        ],
        "pairs": [
            {
                "cells": None if table.cells is None else table.cells.tolist(),
                "weights": encode_array(table.weights),
            }
            for _, table in sorted(levels.cross_tabulations.items(), key=lambda item: item[0])
        ],
    }


def decode_coded_moments(fields: Fields, variable_count: int, target_count: int) -> CodedMoments:
    columns, pairs = fields.get_objects("columns"), fields.get_objects("pairs")
    ranges = tuple(
        DummyRange(
            column.get_integer("start"), column.get_integer("stop"), column.get("baseline", bool)
        )
        for column in columns
    )
    bounds = [*(bound for dummies in ranges for bound in dummies[:2]), variable_count]
    if not ranges or any(first > second for first, second in pairwise(bounds)):
        raise fields.make_error("columns", "is empty or does not agree with n_variables")
    layout, keys = CodedLayout(variable_count, ranges), list(combinations(range(len(ranges)), 2))
    if len(pairs) != len(keys):
        raise fields.make_error("pairs", f"has {len(pairs)} entries, not {len(keys)}")
    terms = get_polynomial_terms(variable_count - sum(dummies.dummy_count for dummies in ranges))
    numeric = decode_moment_matrix(fields.get_object("numeric"), terms, target_count)
    counts, width = [d.dummy_count + d.has_baseline for d in ranges], 1 + terms.count + target_count

    def get_sums(owner: Fields, key: str, shape: Shape) -> RealArray:
        sums = owner.get_real_array(key, shape)
        if isinstance(sums, DoubleDouble) != numeric.is_double_double:
            raise owner.make_error(key, "differs in precision from the numeric moments")
        return sums

    def decode_table(pair: Fields, shape: tuple[int, int]) -> CrossTabulation:
        cell_count = shape[0] * shape[1]
        if pair.is_null("cells"):
            return CrossTabulation(shape, get_sums(pair, "weights", (cell_count,)))
        cells = pair.get_integers("cells", None, 0, cell_count - 1)
        if (np.diff(cells) <= 0).any():
            raise pair.make_error("cells", "does not ascend")
        return CrossTabulation(shape, get_sums(pair, "weights", cells.shape), cells)

    items = list(zip(columns, counts, strict=True))
    levels = LevelMoments(
        numeric,
        tuple(get_sums(column, "sums", (count, width)) for column, count in items),
        tuple(column.get_integers("n_rows", count, 0, numeric.n_rows) for column, count in items),
        {
            (i, j): decode_table(pair, (counts[i], counts[j]))
            for (i, j), pair in zip(keys, pairs, strict=True)
        },
    )
    return CodedMoments(levels, layout)
