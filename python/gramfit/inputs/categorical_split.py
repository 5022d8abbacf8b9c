"""Separating the categorical columns of a Schema from the others."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema


def remove_categorical_columns(schema: Schema) -> Schema:
    """Return `schema` without the columns that have levels."""
    if schema.columns is None or all(column.levels is None for column in schema.columns):
        return schema
    columns = tuple(column for column in schema.columns if column.levels is None)
    return replace(schema, n_variables=len(columns), columns=columns)


def split_categorical_columns(dataset: Dataset) -> tuple[Dataset, dict[str, NDArray[np.intp]]]:
    """Return `dataset` without those columns, and the `LevelCodes.decode` of each with a dummy."""
    if (schema := remove_categorical_columns(dataset.schema)) is dataset.schema:
        return dataset, {}
    name_by_start, start = {}, 0
    for column in dataset.schema.columns or ():
        width = 1 if column.levels is None else len(column.levels) - column.baseline
        if column.levels is not None and width > 0:
            name_by_start[start] = column.name
        start += max(width, 0)
    x, levels, start = [], {}, 0
    for block in dataset.x:
        if start in name_by_start:
            assert isinstance(block, CodedColumns)
            levels[name_by_start[start]] = block.level_codes.decode()
        else:
            x.append(block)
        start += block.shape[1]
    return replace(dataset, x=tuple(x), schema=schema), levels
