"""Computing the state of a formula's transforms from the rows that the fit will use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gramfit.inputs.dataset import Dataset
from gramfit.inputs.formula.evaluation import read_values
from gramfit.inputs.formula.statistics import Passes, Reduction
from gramfit.inputs.formula.terms import Expression, Factor, Formula, Kind, Term
from gramfit.inputs.formula.transforms import State

type _Results = dict[int, Any]  # by the index of a column; it lacks the columns with no active row
type ReduceBatches = Callable[
    [Callable[[Dataset], _Results], Callable[[_Results, _Results], _Results]], _Results
]


def train_transforms(formula: Formula, read_rows: Callable[[Formula], ReduceBatches]) -> Formula:
    """Return `formula` with the state of every transform.

    Args:
        formula: A parsed formula.
        read_rows: Returns `DataSource.reduce_batches` for the complete rows of another formula.

    Raises:
        ValueError: If no row is complete, or the values do not determine a transform.
    """
    while untrained := set(formula.untrained_transforms):
        ready = [
            e for e in formula.untrained_transforms if untrained.isdisjoint(e.operands[0].nodes)
        ]
        arguments = list(dict.fromkeys(expression.operands[0] for expression in ready))
        reduce_batches = read_rows(_make_argument_formula(formula, arguments, untrained))
        columns = [arguments.index(expression.operands[0]) for expression in ready]
        states = _run_passes(ready, columns, reduce_batches)
        formula = replace(formula, states=(*formula.states, *states))
    return formula


def _make_argument_formula(
    formula: Formula, arguments: Sequence[Expression], untrained: set[Expression]
) -> Formula:
    """Return a formula with `arguments` as terms, and the same incomplete rows as `formula`."""

    def iterate_trained(expression: Expression) -> Iterator[Expression]:
        if untrained.isdisjoint(expression.nodes):
            yield expression
        else:
            yield from (
                part for operand in expression.operands for part in iterate_trained(operand)
            )

    parts = [part for each in formula.iterate_expressions() for part in iterate_trained(each)]
    parts += map(Expression.from_column, (*formula.input_names, *formula.target_input_names))
    presence = Expression("<presence>", Kind.PRESENCE, operands=tuple(dict.fromkeys(parts)))
    # `positive` makes a column of text an error, not a categorical factor.
    factors = tuple(
        Factor(
            each.label,
            each.text,
            Expression(f"+({each.text})", Kind.OPERATION, "positive", (each,)),
        )
        for each in arguments
    )
    terms = tuple(Term((index,)) for index in range(len(factors)))
    return Formula(formula.text, (presence,), factors, terms, states=formula.states)


def _run_passes(
    expressions: Sequence[Expression], columns: Sequence[int], reduce_batches: ReduceBatches
) -> list[tuple[str, State]]:
    """Run the passes of all the transforms side by side, so that they share each read."""
    pending: dict[int, Passes[State]] = {
        index: each.transform.compute_state()
        for index, each in enumerate(expressions)
        if each.transform is not None
    }
    results, states = dict.fromkeys(pending), {}
    while True:
        reductions = {}
        for index, passes in pending.items():
            try:
                reductions[index] = passes.send(results[index])
            except StopIteration as stop:
                states[index] = stop.value
            except ValueError as error:
                raise ValueError(f"{expressions[index].text} is not defined. {error}") from None
        if not (pending := {index: pending[index] for index in reductions}):
            break
        results = reduce_batches(
            partial(_map_batch, reductions, columns), partial(_combine_results, reductions)
        )
        if not results:
            raise ValueError("No rows are left: each one has a missing value or a weight of zero.")
    for index, state in states.items():
        if not np.isfinite(state).all():
            raise ValueError(f"{expressions[index].text} overflows. Rescale its argument.")
    return [(each.text, states[index]) for index, each in enumerate(expressions)]


def _map_batch(
    reductions: dict[int, Reduction], columns: Sequence[int], batch: Dataset
) -> _Results:
    total: _Results = {}
    blocks = [(block, index) for block in batch.x for index in range(block.shape[1])]
    for rows in batch.split_rows():
        active = slice(None) if batch.active_mask is None else batch.active_mask[rows]
        for index, reduction in reductions.items():
            values = read_values(*blocks[columns[index]], rows)[active]
            if not np.isfinite(values).all():
                batch.validate()
            if len(values):
                with np.errstate(all="ignore"):
                    total = _combine_results(
                        reductions, total, {index: reduction.map_values(values)}
                    )
    return total


def _combine_results(
    reductions: dict[int, Reduction], first: _Results, second: _Results
) -> _Results:
    common = first.keys() & second.keys()
    return first | second | {i: reductions[i].combine(first[i], second[i]) for i in common}
