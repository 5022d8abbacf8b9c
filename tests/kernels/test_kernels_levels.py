"""The kernels for categorical columns, against rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.level_codes import LevelCodes
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Precision
from gramfit.kernels import select_backend
from gramfit.kernels.levels_protocol import Grouping
from kernel_cases import kernel_sets  # noqa: F401

TOLERANCES = {Precision.FLOAT64: 8e-15, Precision.DOUBLE_DOUBLE: 1e-29}


@pytest.fixture
def kernels(kernel_sets):  # noqa: F811
    return select_backend(kernel_sets.__name__.rpartition(".")[2]).levels


def get_fraction(values, index):
    value = to_double_double(values)[index]
    return Fraction(float(value.hi)) + Fraction(float(value.lo))


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("degree", [1, 2])
def test_level_sums_match_rational_arithmetic(kernels, precision, is_weighted, degree):
    rng, row_count = np.random.default_rng(1), 701
    x = rng.normal(1e6, 1, (row_count, 1))
    integers = 2**60 + rng.integers(0, 999, (row_count, 1))
    y = rng.normal(size=(row_count, 2)).astype(np.float32)
    first = rng.choice(np.arange(-1, 4, dtype=np.int8), row_count, p=[0.05, 0.8, 0.05, 0.05, 0.05])
    second = rng.integers(-1, 7, 2 * row_count)[::2]
    weights = None
    if is_weighted:
        weights = rng.random(row_count) * (rng.random(row_count) > 0.2)
        weights[first == 2] *= 1e-20
        x[weights == 0] = np.nan
    lookup = np.array([2, -1, 0, 1, 2], np.int32)
    codes = [LevelCodes(first, 3), LevelCodes(second, 4, lookup)]
    shift, exponent = [1e6 + 0.1, 2.0**60, 0.3, 0.0], [0, 3, -2, 0]
    terms = get_polynomial_terms(2, degree)
    transform = ColumnTransform(terms, np.array(shift), np.array(exponent), 4 * is_weighted)
    groupings = [Grouping((0,), 3 + terms.count), Grouping((1,), 2), Grouping((0, 1), 1)]
    groupings.append(Grouping((1, 0), 3))
    block = RowBlock((x, integers), (y,), weights)
    results = kernels.compute_level_sums(block, transform, codes, groupings, precision, None)

    rows_by_levels = {}
    for row in range(row_count):
        weight = Fraction(weights[row]) / 16 if is_weighted else Fraction(1)
        if weight:
            values = [*x[row].tolist(), *integers[row].tolist(), *y[row].tolist()]
            u = [
                (Fraction(value) - Fraction(offset)) / Fraction(2) ** power
                for value, offset, power in zip(values, shift, exponent, strict=True)
            ]
            monomials = [np.prod([Fraction(1), *(u[j] for j in m)]) for m in terms.monomials]
            levels = int(first[row]), int(lookup[second[row]]) if 0 <= second[row] < 5 else -1
            rows_by_levels.setdefault(levels, []).append([weight * f for f in monomials + u[2:]])
    for (columns, width), (sums, row_counts) in zip(groupings, results, strict=True):
        cells = list(np.ndindex(*(codes[j].level_count for j in columns)))
        assert sums.shape == (len(cells), width)
        for index, cell in enumerate(cells):
            rows = [
                row
                for levels, rows in rows_by_levels.items()
                if tuple(levels[j] for j in columns) == cell
                for row in rows
            ]
            assert row_counts[index] == len(rows)
            for j in range(width):
                error = abs(get_fraction(sums, (index, j)) - sum(row[j] for row in rows))
                assert error <= TOLERANCES[precision] * sum(abs(row[j]) for row in rows)


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("level_count", [2, 300_000])
def test_equal_rows_of_one_large_level_accumulate_no_error(kernels, precision, level_count):
    row_count = 1_000_000
    block = RowBlock((np.full((row_count, 1), 0.1),), (), np.full(row_count, 0.7))
    transform = ColumnTransform.make_identity(get_polynomial_terms(1), 0)
    codes = [LevelCodes(np.ones(row_count, np.int32), level_count)]
    [(sums, _)] = kernels.compute_level_sums(
        block, transform, codes, [Grouping((0,), 2)], precision, None
    )
    for column, expected in enumerate([Fraction(0.7), Fraction(0.7) * Fraction(0.1)]):
        ratio = get_fraction(sums, (1, column)) / (expected * row_count)
        assert abs(ratio - 1) <= TOLERANCES[precision]


@pytest.mark.parametrize("level_count", [5, 3_000, 90_000])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_level_sums_have_the_same_bits_for_any_thread_count(kernels, level_count, is_sorted):
    rng, row_count = np.random.default_rng(2), 200_000
    x, levels = rng.normal(size=(row_count, 6)), rng.integers(0, level_count, row_count)
    levels = np.sort(levels) if is_sorted else levels
    transform = ColumnTransform.make_identity(get_polynomial_terms(6), 0)
    codes = [LevelCodes(levels, level_count), LevelCodes((levels % 3).astype(np.int16), 3)]
    groupings = [Grouping((0,), 7), Grouping((1,), 7), Grouping((0, 1), 1)]
    results = [
        kernels.compute_level_sums(
            RowBlock((x,)), transform, codes, groupings, Precision.FLOAT64, threads
        )
        for threads in (1, 2, 5)
    ]
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(actual.sums, expected.sums)
            np.testing.assert_array_equal(actual.row_counts, expected.row_counts)
    expected_sums = np.bincount(levels, x[:, 5], level_count)
    np.testing.assert_allclose(results[0][0].sums[:, 6], expected_sums, atol=1e-10)
    np.testing.assert_array_equal(results[0][1].row_counts, np.bincount(levels % 3))


@pytest.mark.parametrize("row_count", [0, 3])
def test_a_block_without_columns_gives_counts(kernels, row_count):
    transform = ColumnTransform.make_identity(get_polynomial_terms(0), 0)
    codes = [LevelCodes(np.ones(row_count, np.int32), 2), LevelCodes(np.ones(row_count, int), 0)]
    groupings = [Grouping((0,), 1), Grouping((0, 1), 1)]
    block = RowBlock((np.empty((row_count, 0)),))
    counts, empty = kernels.compute_level_sums(
        block, transform, codes, groupings, Precision.FLOAT64, None
    )
    assert counts.sums.tolist() == [[0], [row_count]]
    assert empty.sums.shape == (0, 1)


@pytest.mark.parametrize("level_counts", [(3, 4), (100_000, 70_000)])
def test_pairs_are_distinct_and_sorted(kernels, level_counts):
    rng = np.random.default_rng(3)
    first, second = (rng.choice(rng.integers(-1, count + 1, 40), 900) for count in level_counts)
    pairs = kernels.encode_pairs(*map(LevelCodes, (first, second), level_counts, strict=True))
    rows = [
        (a, b) if 0 <= a < level_counts[0] and 0 <= b < level_counts[1] else None
        for a, b in zip(first.tolist(), second.tolist(), strict=True)
    ]
    expected = sorted(set(rows) - {None})
    assert list(zip(pairs.first.tolist(), pairs.second.tolist(), strict=True)) == expected
    assert pairs.codes.level_count == len(expected)
    assert [expected[code] if code >= 0 else None for code in pairs.codes.codes] == rows


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [1, 3])
def test_level_values_are_added_to_their_rows(kernels, order, width):
    rng, row_count = np.random.default_rng(4), 70_001
    first, second = rng.integers(-1, 6, row_count, np.int8), rng.integers(0, 3, row_count)
    values = [rng.normal(size=(5, width)), rng.normal(size=(width, 2)).T]
    out = np.array(rng.normal(size=(row_count, width)), order=order)
    expected = out + np.vstack([values[0], np.zeros(width)])[first] + values[1][second // 2]
    codes = [LevelCodes(first, 5), LevelCodes(second, 2, np.array([0, 0, 1], np.int32))]
    kernels.add_level_values(out, codes, values, None)
    np.testing.assert_array_equal(out, expected)
