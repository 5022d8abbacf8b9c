"""Which dummies each term needs, so that X spans the model without a redundant column.

A term with k categorical factors spans 2ᵏ components: in each, a categorical factor is absent or
lacks its baseline. A term gets the components that no earlier term has. Two components that differ
in one factor join into a subterm in which that factor has a dummy for every level.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import compress, product
from typing import NamedTuple

from gramfit.inputs.baselines import Baselines
from gramfit.inputs.formula.terms import Term


class Subterm(NamedTuple):
    """Adjacent columns of X: the products of `factors`, of which `reduced` lack their baseline."""

    term_index: int
    factors: tuple[int, ...]
    reduced: frozenset[int] = frozenset()


@lru_cache(maxsize=256)
def compute_subterms(
    terms: tuple[Term, ...], categorical: frozenset[int], baselines: Baselines | None
) -> tuple[Subterm, ...]:
    """Return the subterms in the order of X's columns.

    Args:
        terms: Those of a Formula.
        categorical: The indices of the categorical factors.
        baselines: None gives a dummy to every level of every subterm that some model needs, for a
            batch whose baselines are not known yet.
    """
    if baselines is None:
        subterms: dict[frozenset[int], Subterm] = {}
        candidates = (s for each in Baselines for s in compute_subterms(terms, categorical, each))
        for subterm in sorted(candidates, key=lambda subterm: subterm.term_index):
            subterms.setdefault(frozenset(subterm.factors), subterm._replace(reduced=frozenset()))
        return tuple(subterms.values())
    if baselines is Baselines.NONE:
        return tuple(Subterm(index, term.factors) for index, term in enumerate(terms))
    return tuple(_iterate_subterms(terms, categorical, baselines is Baselines.ALL))


def _iterate_subterms(
    terms: tuple[Term, ...], categorical: frozenset[int], has_constant: bool
) -> Iterator[Subterm]:
    spanned: set[frozenset[int]] = {frozenset()} if has_constant else set()
    for term_index, (factors, _) in enumerate(terms):
        choices = [(True, False) if factor in categorical else (True,) for factor in factors]
        components = []
        for selectors in product(*choices):
            component = frozenset(compress(factors, selectors))
            if component not in spanned:
                spanned.add(component)
                components.append(component)
        joined: list[tuple[frozenset[int], frozenset[int]]] = []
        for component in sorted(components, key=len):
            _join_component(joined, component, component & categorical)
        for present, reduced in joined:
            yield Subterm(term_index, tuple(f for f in factors if f in present), reduced)


def _join_component(
    joined: list[tuple[frozenset[int], frozenset[int]]],
    present: frozenset[int],
    reduced: frozenset[int],
) -> None:
    """Append (present, reduced), after merging each entry that lacks just one reduced factor."""
    for index, (other_present, other_reduced) in enumerate(joined):
        extra = present - other_present
        is_sibling = len(extra) == 1 and other_present < present and extra <= reduced
        if is_sibling and other_reduced == reduced - extra:
            del joined[index]
            return _join_component(joined, present, other_reduced)
    joined.append((present, reduced))
