"""The choice of DesignMatrix for a Dataset."""

from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.design.dense import DenseDesign
from gramfit.design.protocol import DesignMatrix
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.sparse import SparseColumns
from gramfit.kernels import Backend
lazy from gramfit.design.coded import CodedDesign
lazy from gramfit.design.sparse import SparseDesign


def make_design(
    dataset: Dataset, terms: PolynomialTerms, backend: Backend, threads: int | None
) -> DesignMatrix:
    """Return the DesignMatrix that suits the storage of `dataset.x`."""
    if terms.degree == 1 and dataset.x and type(dataset.x[0]) is SparseColumns:
        return SparseDesign(dataset, terms, backend, threads)
    if is_coded(dataset, terms):
        return CodedDesign(dataset, terms, backend, threads)
    return DenseDesign(dataset, terms, backend, threads)


def is_coded(dataset: Dataset, terms: PolynomialTerms) -> bool:
    """Whether `dataset.x` has CodedColumns, and CodedRows can represent their `terms`."""
    coded = [block for block in dataset.x if isinstance(block, CodedColumns)]
    return bool(coded) and (terms.degree == 1 or all(block.multiplier is None for block in coded))
