"""The values of expressions on the rows of a frame, a block at a time."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.errors import InvalidValueError
from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import BLOCK_VALUES, Labels
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.formula.operations import OPERATIONS, Values
from gramfit.inputs.formula.terms import Constant, Expression, Formula, Kind
from gramfit.inputs.frames.protocol import ColumnKind, Frame, Series
from gramfit.inputs.labels import encode_series, normalize_text, read_labels
from gramfit.inputs.numeric import read_numeric_columns

_FLOAT64_EPSILON = 2.0**-52
_NARROW_TYPES: dict[float, Any] = {2.0**-10: np.float16, 2.0**-23: np.float32}  # by epsilon
_MAX_EXACT_INTEGER = 2**53
_EVALUATED_ROW_COUNT = 1 << 14  # the intermediate arrays of so many rows stay in cache
_LABEL_KINDS = (ColumnKind.TEXT, ColumnKind.CATEGORY, ColumnKind.TEMPORAL)

type Evaluate = Callable[[slice], Values]  # returns (rows,), (columns, rows) or a scalar


class ComputedColumns(ColumnBlock):
    """Columns that `evaluate` computes each time that they are read."""

    def __init__(self, evaluate: Evaluate, shape: tuple[int, int], storage_epsilon: float) -> None:
        self._evaluate, self.shape = evaluate, shape
        self.storage_epsilon = max(storage_epsilon, _FLOAT64_EPSILON)

    def read(self, rows: slice) -> tuple[NDArray[np.float64], None]:
        indices = range(*rows.indices(self.shape[0]))
        values = np.empty((self.shape[1], len(indices)))
        with np.errstate(all="ignore"):
            for part in split_range(len(indices), _EVALUATED_ROW_COUNT):
                block = indices[part]
                values[:, part] = self._evaluate(slice(block.start, block.stop, block.step))
        return values.T, None


class Evaluator:
    """Reads each column of `frame` once, and evaluates the expressions of `formula` on them."""

    def __init__(self, frame: Frame, formula: Formula, encoder: Encoder | None = None) -> None:
        self._frame, self._formula, self._encoder = frame, formula, encoder
        self.input_blocks: dict[str, ColumnBlock] = {}  # the numeric columns that were read
        self._series: dict[str, Series] = {}
        self._blocks: dict[Expression, ColumnBlock] = {}
        self._remaining_value_count = BLOCK_VALUES  # so many results are computed once and stored

    def get_series(self, name: str) -> Series:
        """Return the column `name` in its adapter."""
        if name not in self._series:
            self._series[name] = self._frame.get_series(name)
        return self._series[name]

    def get_block(self, expression: Expression, argument: str = "X") -> ColumnBlock:
        """Return the numeric columns of `expression`. A plain column is read in place."""
        if expression.kind is Kind.COLUMN:
            return self._get_input_block(expression.name, argument)
        if expression not in self._blocks:
            evaluate = self._compile(expression, argument)
            inputs = filter(None, map(self.input_blocks.get, expression.column_names))
            self._blocks[expression] = self._make_block(
                evaluate, expression.basis_size or 1, list(inputs)
            )
        return self._blocks[expression]

    def multiply_columns(self, columns: Sequence[tuple[ColumnBlock, int]]) -> ColumnBlock:
        """Return the product of single columns, each given by its block and its index there."""
        if len(columns) == 1 and columns[0][0].shape[1] == 1:
            return columns[0][0]
        readers = [partial(read_values, block, index) for block, index in columns]
        evaluate = partial(_apply_function, _multiply_values, readers)
        return self._make_block(evaluate, 1, [block for block, _ in columns])

    def encode_labels(self, expression: Expression, normalizes: bool) -> Labels:
        """Return the levels of a categorical factor. Whole numbers become integers."""
        if expression.kind is Kind.COLUMN:
            series = self.get_series(expression.name)
            subject = f"Column {expression.name!r}"
            labels = encode_series(series, subject, normalizes=normalizes, encoder=self._encoder)
            if series.kind is ColumnKind.CATEGORY:
                return labels
        else:
            values = self.get_block(expression).read(slice(None))[0][:, 0]
            labels = read_labels(values, expression.text, self._encoder)
            if expression.kind is Kind.MATCH or (
                expression.kind is Kind.OPERATION and OPERATIONS[expression.name].is_condition
            ):
                return labels._replace(keys=labels.keys.astype(bool))
        if labels.keys.dtype.kind != "f":
            return labels
        keys = (
            int(key) if key.is_integer() and abs(key) <= _MAX_EXACT_INTEGER else key
            for key in labels.keys.tolist()
        )
        return labels._replace(keys=np.fromiter(keys, object))

    def check_domain(self, expression: Expression, active_mask: BoolArray | None) -> None:
        """Raise an InvalidValueError if an active row is outside the bounds of a spline."""
        if expression.transform is None:
            return
        if not (domain := expression.transform.get_domain(self._get_state(expression))):
            return
        block = self.get_block(expression.operands[0])
        for rows in split_range(block.shape[0], BLOCK_VALUES):
            values = read_values(block, 0, rows).astype(np.float64, copy=False)
            is_outside = (values < domain[0]) | (values > domain[1])
            is_outside &= True if active_mask is None else active_mask[rows]
            for row in np.flatnonzero(is_outside)[:1].tolist():
                raise InvalidValueError(
                    f"X has the value {values[row]}",
                    f"It is outside the bounds {domain[0]} and {domain[1]} of the spline. Pass "
                    'bs a wider lower_bound and upper_bound, or extrapolation="extend" or "clip".',
                    "X",
                    rows.start + row,
                    expression.operands[0].label,
                )

    def _make_block(self, evaluate: Evaluate, width: int, inputs: list[ColumnBlock]) -> ColumnBlock:
        epsilon = max((block.storage_epsilon for block in inputs), default=0.0)
        block = ComputedColumns(evaluate, (self._frame.n_rows, width), epsilon)
        if self._frame.n_rows * width > self._remaining_value_count:
            return block
        self._remaining_value_count -= self._frame.n_rows * width
        return ArrayColumns(*block.read(slice(None)), block.storage_epsilon)

    def _get_input_block(self, name: str, argument: str) -> ColumnBlock:
        if name not in self.input_blocks:
            [self.input_blocks[name]] = read_numeric_columns(
                [(name, self.get_series(name))], argument
            )
        return self.input_blocks[name]

    def _get_state(self, expression: Expression) -> tuple[float, ...]:
        state = self._formula.get_state(expression)
        assert state is not None, f"{expression.text} is not trained"
        return state

    def _compile(self, expression: Expression, argument: str) -> Evaluate:
        """Return the function of the rows. Errors in the types of columns are raised here."""
        match expression.kind:
            case Kind.COLUMN:
                return partial(read_values, self._get_input_block(expression.name, argument), 0)
            case Kind.NUMBER:
                number = _convert_number(expression.constants[0])
                return lambda _: number
            case Kind.MATCH:
                return self._compile_match(expression, argument)
            case Kind.PRESENCE:
                readers = [self._compile_presence(each, argument) for each in expression.operands]
                return partial(_compute_presence, readers)
        operands = [self._compile(operand, argument) for operand in expression.operands]
        if expression.transform is None:
            return partial(_apply_function, OPERATIONS[expression.name].function, operands)
        apply, state = expression.transform.apply, self._get_state(expression)
        return lambda rows: apply(np.atleast_1d(operands[0](rows)), state)

    def _compile_match(self, expression: Expression, argument: str) -> Evaluate:
        [operand], compare = expression.operands, OPERATIONS[expression.name].function
        if (labels := self._encode_label_column(operand)) is not None:
            series = self.get_series(operand.name)
            table = np.append(_match_keys(labels.keys, expression, series.time_zone), np.nan)
            return lambda rows: table.take(labels.codes[rows])
        evaluate = self._compile(operand, argument)
        if any(isinstance(constant, str) for constant in expression.constants):
            if self._is_all_null(operand):
                return evaluate
            raise TypeError(f"{expression.text} compares numbers with text. Remove the quotes.")
        numbers = list(map(_convert_number, expression.constants))
        if operand.kind is Kind.COLUMN:  # 0.1 equals a float32 0.1, as it does in NumPy
            dtype = _NARROW_TYPES.get(self.input_blocks[operand.name].storage_epsilon)
            numbers = [dtype(n) if dtype and abs(n) < np.finfo(dtype).max else n for n in numbers]
        join = np.minimum if expression.name == "not_equal" else np.maximum

        def evaluate_match(rows: slice) -> Values:
            values = evaluate(rows)
            results = (compare(values, number) for number in numbers or [np.float64(np.inf)])
            return reduce(join, results)

        return evaluate_match

    def _compile_presence(self, expression: Expression, argument: str) -> Evaluate:
        if (labels := self._encode_label_column(expression, allows_objects=True)) is None:
            return self._compile(expression, argument)
        return lambda rows: np.where(labels.codes[rows] < 0, np.nan, 0.0)

    def _encode_label_column(
        self, expression: Expression, allows_objects: bool = False
    ) -> Labels | None:
        """Return the labels of a column that does not hold numbers, and None for anything else."""
        if expression.kind is not Kind.COLUMN:
            return None
        series = self.get_series(expression.name)
        if series.kind in _LABEL_KINDS or (allows_objects and series.kind is not ColumnKind.NUMBER):
            return encode_series(series, f"Column {expression.name!r}")
        return None

    def _is_all_null(self, expression: Expression) -> bool:
        """A column of nulls has no type to check."""
        is_column = expression.kind is Kind.COLUMN
        return is_column and bool(self.input_blocks[expression.name].compute_missing_mask().all())


def read_values(block: ColumnBlock, index: int, rows: slice) -> Values:
    """Return one column as floats, with NaN where it is missing."""
    values, mask = block.read(rows)
    values = values[:, index]
    is_wide = values.dtype.kind in "iu" and values.dtype.itemsize == 8 and len(values) > 0
    # Differences of timestamps need all 64 bits, which long double has on most platforms.
    is_wide = is_wide and max(int(values.max()), -int(values.min())) > _MAX_EXACT_INTEGER
    floats: Values = values.astype(np.longdouble if is_wide else np.float64, copy=False)
    return floats if mask is None else np.where(mask[:, index], np.nan, floats)


def _convert_number(value: Constant) -> Any:
    is_wide = isinstance(value, int) and _MAX_EXACT_INTEGER < abs(value) < 2**64
    return np.longdouble(value) if is_wide else np.float64(value)


def _apply_function(
    function: Callable[..., Values], operands: Sequence[Evaluate], rows: slice
) -> Values:
    return function(*[operand(rows) for operand in operands])


def _multiply_values(*operands: Values) -> Values:
    return reduce(np.multiply, operands)


def _compute_presence(operands: list[Evaluate], rows: slice) -> Values:
    masks = (np.atleast_2d(np.isnan(operand(rows))).any(axis=0) for operand in operands)
    return np.where(reduce(np.logical_or, masks), np.nan, 0.0)


def _match_keys(keys: NDArray[Any], expression: Expression, time_zone: str | None) -> BoolArray:
    """Return the result of a MATCH for each key of a column of text, categories or dates."""
    constants: list[Any] = list(expression.constants)
    has_text = [isinstance(constant, str) for constant in constants]
    is_ordering = expression.name not in ("equal", "not_equal")
    if keys.dtype.kind == "M" and all(has_text) and time_zone is None:
        constants = [np.datetime64(constant) for constant in constants]
    elif all(isinstance(key, str) for key in keys) and all(has_text) and not is_ordering:
        keys = np.fromiter(map(normalize_text, keys), object)
        constants = list(map(normalize_text, constants))
    elif len(keys) and (keys.dtype.kind not in "biuf" or any(has_text)):
        raise TypeError(
            f"{expression.text} cannot be evaluated. Text is compared with text by ==, != and "
            "`in`, numbers with numbers, and dates without a time zone with text such as "
            "'2020-01-31'."
        )
    if is_ordering and len(keys):
        return np.asarray(getattr(np, expression.name)(keys, constants[0]), bool)
    is_equal = reduce(np.logical_or, (keys == c for c in constants), np.zeros(len(keys), bool))
    return np.asarray(~is_equal if expression.name == "not_equal" else is_equal)
