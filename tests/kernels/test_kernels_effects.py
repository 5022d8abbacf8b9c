"""The kernels for absorbed effects, against their definitions in dense arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit
from exact import to_rational
from gramfit.core.row_block import RowBlock
from gramfit.kernels import select_backend
from gramfit.kernels.effects_protocol import CellGroups

LEVEL_COUNT = 12  # of each effect


@pytest.fixture
def kernels(backend):
    return select_backend(backend).effects


def draw_groups(effect_count, is_weighted):
    """Return groups, some of them empty, and the dense D, F and W."""
    rng = np.random.default_rng(0)
    groups = np.sort(rng.integers(30, size=90))
    levels = rng.integers(LEVEL_COUNT, size=(90, effect_count)) + LEVEL_COUNT * np.arange(
        effect_count
    )
    weights, size = rng.uniform(1, 3, 90) if is_weighted else None, LEVEL_COUNT * effect_count
    cells = CellGroups(np.searchsorted(groups, range(33)), levels.astype(np.int32), weights, size)
    W = np.diag(weights) if is_weighted else np.eye(90)
    return cells, np.eye(32)[groups], np.eye(size)[levels].sum(axis=1), W


def compute_schur(D, F, W):
    return F.T @ W @ F - F.T @ W @ D @ np.linalg.pinv(D.T @ W @ D) @ D.T @ W @ F


def check_schur_products(kernels, effect_count, is_weighted, width):
    (groups, D, F, W), rng = draw_groups(effect_count, is_weighted), np.random.default_rng(1)
    values, sums = rng.normal(size=(groups.level_count, width)), D.T @ rng.normal(size=(90, width))
    S = compute_schur(D, F, W)
    assert_allclose(kernels.compute_schur_matrix(groups, 1), S, atol=1e-12)
    assert_allclose(kernels.apply_schur(groups, values, None, 1)[0], S @ values, atol=1e-12)
    products, group_values = kernels.apply_schur(groups, values, sums, 1)
    expected = np.linalg.pinv(D.T @ W @ D) @ (sums - D.T @ W @ F @ values)
    assert_allclose(group_values, expected, atol=1e-12)
    assert_allclose(products, F.T @ W @ (F @ values + D @ expected), atol=1e-12)


def check_subtraction(kernels, width):
    rng = np.random.default_rng(2)
    parts = rng.normal(size=(203, width)), rng.integers(2**62, size=(203, 1))
    parts += (np.asfortranarray(rng.normal(size=(203, 2))), np.ones((203, 1), np.float32))
    codes = list(rng.integers(5, size=(3, 203), dtype=np.int32))
    values = list(rng.normal(size=(3, 5, width + 4)))
    expected = np.hstack([to_rational(part) for part in parts])
    expected -= sum(to_rational(table)[column] for table, column in zip(values, codes, strict=True))
    high, _ = kernels.subtract_effects(RowBlock(parts), codes, values, False, 1)
    assert_allclose(high, expected.astype(float), rtol=1e-15, atol=1e-14)
    high, low = kernels.subtract_effects(RowBlock(parts), codes, values, True, 1)
    errors = (to_rational(high) + to_rational(low) - expected).astype(float)
    assert (abs(errors) <= 1e-30 * (1 + abs(high))).all()


@pytest.mark.parametrize(("effect_count", "width"), [(1, 1), (2, 7), (3, 29)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_schur_complement(kernels, effect_count, is_weighted, width):
    check_schur_products(kernels, effect_count, is_weighted, width)


@pytest.mark.parametrize("width", [0, 7])
def test_the_subtraction_of_effects(kernels, width):
    check_subtraction(kernels, width)


@pytest.mark.skipif("cpp" not in gramfit.backends(), reason="needs the extension")
def test_every_instruction_set():
    backend = select_backend("cpp")
    original = backend.kernels.get_instruction_set()
    try:
        for name in backend.kernels.list_instruction_sets():
            backend.kernels.set_instruction_set(name)
            check_schur_products(backend.effects, 2, True, 15)
            check_subtraction(backend.effects, 7)
    finally:
        backend.kernels.set_instruction_set(original)


def test_cells_are_grouped_by_a_stable_sort(kernels):
    rng = np.random.default_rng(3)
    groups, *codes = rng.integers(1, 9, size=(3, 50), dtype=np.int32)
    tables, weights = list(rng.integers(99, size=(2, 9), dtype=np.int32)), rng.random(50)
    offsets, levels, sorted_weights = kernels.group_cells(groups, 11, codes, tables, weights)
    order = np.argsort(groups, kind="stable")
    assert_array_equal(offsets, np.searchsorted(groups[order], range(12)))
    assert_array_equal(levels, np.c_[tables[0][codes[0]], tables[1][codes[1]]][order])
    assert_array_equal(sorted_weights, weights[order])


@pytest.mark.parametrize("edge_count", [25, 60, 3000])
def test_components_are_labeled_by_their_smallest_vertex(kernels, edge_count):
    rng = np.random.default_rng(edge_count)
    left = rng.integers(30, size=edge_count, dtype=np.int32)
    right = rng.integers(5, size=edge_count, dtype=np.int32) * 3 + left % 3
    is_reachable = np.eye(50, dtype=bool)
    is_reachable[left, 32 + right] = is_reachable[32 + right, left] = True
    expected = np.linalg.matrix_power(is_reachable, 64).argmax(axis=1)
    assert_array_equal(kernels.label_components(left, right, 32, 18), expected)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_laplacian_factor_is_a_close_preconditioner(kernels, is_weighted):
    groups, D, F, W = draw_groups(1, is_weighted)
    factor = kernels.factorize_laplacian(groups)
    eigenvalues = np.linalg.eigvals(kernels.solve_laplacian(factor, compute_schur(D, F, W)))
    smallest, second, *_, largest = np.sort(eigenvalues.real)
    assert abs(smallest) < 1e-12
    assert 0.4 < second <= largest < 2.5
