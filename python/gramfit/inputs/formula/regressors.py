"""The columns of X and y that a formula takes from a frame."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any

import numpy as np

from gramfit.core.errors import InvalidValueError
from gramfit.core.level_codes import LevelCodes
from gramfit.core.types import BoolArray
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical import CategoricalColumn, infer_levels, mask_blank_labels
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.formula.cells import CellCodes, encode_cells
from gramfit.inputs.formula.evaluation import Evaluator
from gramfit.inputs.formula.schema import Cell, ColumnGroup, FormulaSchema, make_cell_column
from gramfit.inputs.formula.terms import Factor, Formula, Kind
from gramfit.inputs.frames import wrap_frame, wrap_series
from gramfit.inputs.frames.protocol import ColumnKind, Frame
from gramfit.inputs.numeric import read_numeric_columns
from gramfit.inputs.regressors import CATEGORICAL_KINDS, Regressors, finalize_blocks
from gramfit.inputs.schema import FrameColumn, Schema, format_list


def wrap_formula_input(X: Any, frame: Frame | None, formula: Formula) -> Frame:
    """Return `frame`, or else X as the only column that `formula` reads."""
    if frame is not None:
        return frame
    if len(names := formula.input_names) <= 1:
        series = wrap_series(X)
        values = X if series is not None else np.asanyarray(X)
        if series is not None or values.shape[1:] in ((), (1,)):
            column = wrap_frame(
                {(*names, "x")[0]: values if series is not None else values.ravel()}
            )
            assert column is not None
            return column
    raise TypeError(
        f"The fit has a formula of {format_list(names) or 'no columns'}, so X must be a data frame "
        "or a dict with those columns. An array is accepted only for a formula of one column."
    )


class FormulaRegressors(Regressors):
    """The terms of `formula`. A `schema` says which factors are categorical; else dtypes do."""

    is_table = checks_active_rows = True

    def __init__(
        self,
        frame: Frame,
        formula: Formula,
        schema: Schema | None,
        reads_targets: bool,
        encoder: Encoder,
    ) -> None:
        self.n_rows, self.labels, self._formula = frame.n_rows, {}, formula
        self._evaluator = evaluator = Evaluator(frame, formula, encoder)
        self._level_codes: dict[FrameColumn, LevelCodes] = {}
        self._cell_codes: dict[tuple[int, ...], CellCodes] = {}
        names = (*formula.input_names, *(formula.target_input_names if reads_targets else ()))
        frame.require(list(dict.fromkeys(names)), "by the formula")
        if reads_targets:
            self.targets = {each.label: evaluator.get_block(each, "y") for each in formula.targets}
        blocks = []
        for index, factor in enumerate(formula.factors):
            column = None if schema is None else schema.factors[index]
            if self._is_categorical(factor) if column is None else column.levels is not None:
                labels = evaluator.encode_labels(factor.expression, normalizes=column is None)
                self.labels[factor.name] = mask_blank_labels(labels, column) if column else labels
            else:
                blocks.append(evaluator.get_block(factor.expression))
        # With the inputs, a row in which every function is undefined is not taken for an empty one.
        self.numeric_blocks = list(dict.fromkeys([*evaluator.input_blocks.values(), *blocks]))

    def infer_schema(
        self, base: Schema, active_mask: BoolArray | None, baselines: Baselines, all_levels: bool
    ) -> FormulaSchema:
        formula = self._formula
        columns = [self._infer_column(f, active_mask, all_levels) for f in formula.factors]
        for name, term in formula.interactions.items():
            members = tuple(i for i in term.factors if columns[i].levels is not None)
            cells = None
            if len(members) > 1:
                levels = [columns[index].levels or () for index in members]
                cells = {
                    tuple(values[index] for values, index in zip(levels, cell, strict=True))
                    for cell in self._list_cells(columns, members, active_mask)
                }
            columns.append(make_cell_column(name, cells))
        return FormulaSchema.from_schema(base, formula, columns, None if all_levels else baselines)

    def make_blocks(self, schema: Schema, active_mask: BoolArray | None) -> tuple[ColumnBlock, ...]:
        assert isinstance(schema, FormulaSchema)
        for factor in self._formula.factors:
            self._evaluator.check_domain(factor.expression, active_mask)
        blocks: list[ColumnBlock] = []
        for is_plain, groups in groupby(schema.groups, lambda g: bool(self._get_plain_name(g))):
            if is_plain:  # adjacent columns of one array become one view
                names = [name for group in groups for name in self._get_plain_name(group)]
                series = map(self._evaluator.get_series, names)
                blocks += read_numeric_columns(zip(names, series, strict=True), "X")
            else:
                blocks += (b for g in groups for b in self._make_group(schema, g, active_mask))
        return finalize_blocks(blocks, self.n_rows)

    def find_unseen_rows(self, schema: Schema) -> BoolArray:
        """Include the rows with an unseen combination of known levels."""
        assert isinstance(schema, FormulaSchema)
        unseen_mask = super().find_unseen_rows(schema)
        for group in schema.groups:
            if len(members := group.categorical) > 1:
                known_cells = {*group.cells, *group.baseline_cells}
                cells = self._list_cells(schema.factors, members, ~unseen_mask)
                codes, _, used_codes, _ = self._cell_codes.pop(members)
                is_unseen = np.array([cell not in known_cells for cell in cells], bool)
                unseen_mask |= np.isin(codes, used_codes[is_unseen])
        return unseen_mask

    def _is_categorical(self, factor: Factor) -> bool:
        return factor.is_declared_categorical or self._get_kind(factor) in CATEGORICAL_KINDS

    def _get_kind(self, factor: Factor) -> ColumnKind:
        if factor.expression.kind is not Kind.COLUMN:
            return ColumnKind.NUMBER
        return self._evaluator.get_series(factor.expression.name).kind

    def _get_plain_name(self, group: ColumnGroup) -> tuple[str, ...]:
        """Return the name of the numeric column of the frame that `group` is, or nothing."""
        if group.categorical or len(group.numeric) != 1:
            return ()
        expression = self._formula.factors[group.numeric[0]].expression
        return (expression.name,) if expression.kind is Kind.COLUMN else ()

    def _infer_column(
        self, factor: Factor, active_mask: BoolArray | None, is_batch: bool
    ) -> FrameColumn:
        if factor.name not in self.labels:
            return FrameColumn(factor.name)
        is_text = self._get_kind(factor) is ColumnKind.TEXT and not factor.is_declared_categorical
        return infer_levels(factor.name, self.labels[factor.name], is_text, active_mask, is_batch)

    def _get_level_codes(self, column: FrameColumn, active_mask: BoolArray | None) -> LevelCodes:
        if column not in self._level_codes:
            block = CategoricalColumn(self.labels[column.name], column, active_mask)
            self._level_codes[column] = block.level_codes
        return self._level_codes[column]

    def _list_cells(
        self,
        columns: Sequence[FrameColumn],
        members: tuple[int, ...],
        active_mask: BoolArray | None,
    ) -> list[Cell]:
        """Return the cell of each code that an active row of the factors `members` has."""
        if members not in self._cell_codes:
            labels = [self.labels[columns[index].name] for index in members]
            self._cell_codes[members] = encode_cells(labels, active_mask)
        rows = self._cell_codes[members].first_rows
        codes = (self._get_level_codes(columns[index], active_mask) for index in members)
        return list(zip(*(c.select_rows(rows).decode().tolist() for c in codes), strict=True))

    def _make_group(
        self, schema: FormulaSchema, group: ColumnGroup, active_mask: BoolArray | None
    ) -> Iterator[ColumnBlock]:
        factors = self._formula.factors
        numeric = [
            self._evaluator.get_block(factors[i].expression) for i in reversed(group.numeric)
        ]
        if len(numeric) == 1 and not group.categorical:
            yield numeric[0]
            return
        codes, has_baseline = None, False
        if len(group.categorical) == 1:
            codes = self._get_level_codes(schema.factors[group.categorical[0]], active_mask)
            dummy_count = len(group.cells) if numeric else group.column_count
            has_baseline = dummy_count < codes.level_count
        elif group.categorical:
            codes = self._encode_group(schema, group, active_mask)
            has_baseline = bool(group.baseline_cells)
        choices = ([(block, index) for index in range(block.shape[1])] for block in numeric)
        for columns in product(*choices) if group.column_count else ():
            multiplier = self._evaluator.multiply_columns(columns) if columns else None
            if codes is not None:
                yield CodedColumns(codes, has_baseline, multiplier)
            elif multiplier is not None:
                yield multiplier

    def _encode_group(
        self, schema: FormulaSchema, group: ColumnGroup, active_mask: BoolArray | None
    ) -> LevelCodes:
        """Return one level for each of `group.cells`, after one for all its baseline cells."""
        cells = self._list_cells(schema.factors, group.categorical, active_mask)
        codes, code_count, used_codes, first_rows = self._cell_codes[group.categorical]
        first_level = int(bool(group.baseline_cells))
        level_by_cell = dict.fromkeys(group.baseline_cells, 0)
        level_by_cell |= {cell: level for level, cell in enumerate(group.cells, first_level)}
        levels = [level_by_cell.get(cell, -1) for cell in cells]
        if -1 in levels:
            row, cell = min(
                (r, c) for r, c in zip(first_rows, cells, strict=True) if c not in level_by_cell
            )
            columns = [schema.factors[index] for index in group.categorical]
            values = tuple((c.levels or ())[i] for c, i in zip(columns, cell, strict=True))
            raise InvalidValueError(
                f"X has the unseen combination of levels {values!r}",
                "No training row has it, so the fit has no coefficient for it. Leave the row out, "
                'fit again without the interaction, or pass unseen="nan" to predict NaN for it.',
                "X",
                int(row),
                ":".join(column.name for column in columns),
            )
        level_by_code = np.full(code_count, -1, np.int32)
        level_by_code[used_codes] = levels
        return LevelCodes(codes, first_level + len(group.cells), level_by_code)
