"""Which inputs are the target, the weights and the labels."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gramfit.inputs.libraries import is_instance

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from gramfit.inputs.formula.terms import Formula


@dataclass(frozen=True, eq=False)
class ColumnRoles:
    """The inputs other than X. Each names columns of X, or has a value for each row.

    A named column is not a regressor, unless a formula makes it one. An input other than `target`
    is skipped if it is None.

    Attributes:
        target: The argument y.
        weights: The argument weights.
        labels: By argument name, such as {"clusters": "firm"}. They become `Dataset.labels`.
        extra: By argument name. They reach `Dataset.extra` unconverted.
        formula: What `resolve_formula` made of `target`. It then determines X and y.
    """

    target: Any
    weights: Any = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    extra: Mapping[str, Any] = field(default_factory=dict)
    formula: Formula | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        """The keys of `Dataset.labels`."""
        return tuple(name for name, value in self.labels.items() if value is not None)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every input that was given, by its argument name, "y" first."""
        optional = {"weights": self.weights, **self.labels, **self.extra}
        return {"y": self.target} | {n: value for n, value in optional.items() if value is not None}

    @property
    def required_columns(self) -> frozenset[str] | None:
        """The only columns of X that are read, or None if all are."""
        if self.formula is None:
            return None
        names = (str(v) for key, v in self.arguments.items() if key != "y" and np.isscalar(v))
        return frozenset((*self.formula.input_names, *self.formula.target_input_names, *names))

    def replace_arguments(self, values: Mapping[str, Any]) -> ColumnRoles:
        """Return these roles with other `values` for some keys of `arguments`, as for a batch."""
        return replace(
            self,
            target=values.get("y", self.target),
            weights=values.get("weights", self.weights),
            labels={name: values.get(name, value) for name, value in self.labels.items()},
            extra={name: values.get(name, value) for name, value in self.extra.items()},
        )


def is_column_reference(value: Any) -> bool:
    """Return whether `value` names one column or several, and does not hold values itself."""
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1
    if isinstance(value, list | tuple) or is_instance(value, "pandas", "Index") or is_vector:
        return len(value) > 0 and all(isinstance(name, str) for name in value)
    return isinstance(value, str | numbers.Integral)


def is_formula_text(value: Any) -> bool:
    """Return whether `value` is a formula, unless a column has exactly this name."""
    return isinstance(value, str) and "~" in value
