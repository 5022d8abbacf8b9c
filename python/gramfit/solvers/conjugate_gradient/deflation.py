"""The normal equation with its ridge and preconditioner, and without its null space."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from gramfit.core.solution import MAX_REPORTED_RELATIONS
from gramfit.core.types import Float64Array, RealArray
from gramfit.solvers.conjugate_gradient.float32_preconditioner import Float32Preconditioner
from gramfit.solvers.conjugate_gradient.null_space import (
    NullSpace,
    find_last_entries,
    find_null_space,
)
from gramfit.solvers.conjugate_gradient.probe import run_probe
from gramfit.solvers.conjugate_gradient.projector import Projector, scale_rows
from gramfit.solvers.conjugate_gradient.recurrence import dot_columns
from gramfit.solvers.conjugate_gradient.system import EPSILON, NormalSystem

_SAFE_EIGENVALUE = 1e-5  # if a ridge gives this much, the null space needs no deflation


class DeflatedSystem:
    def __init__(self, system: NormalSystem, preconditioner: Float32Preconditioner | None) -> None:
        self.system, self.preconditioner = system, preconditioner
        self._root_penalty = np.sqrt(system.penalty)[:, None]
        self._penalty_projector = self.projector = Projector(
            sparse.csc_array((len(system.scale), 0))
        )
        self._diagonal_preconditioner: Float64Array | float = 1.0
        self.null_space = null_space = self._find_null_space()
        if null_space.involved is None:
            self.projector = null_space.projector
            if system.has_ridge:
                # A point then stands for a coset of the null space: penalize its shortest member.
                vectors = scale_rows(null_space.vectors, self._root_penalty[:, 0])
                self._penalty_projector = Projector(vectors)
        else:
            # Steps are orthogonal to the null space if its terms keep their relative units.
            log_norms = system.transform.design_exponent[1:] - np.log2(system.scale)
            units = np.exp2(2 * (log_norms - np.median(log_norms[null_space.involved])))
            self._diagonal_preconditioner = np.where(null_space.involved, units, 1.0)[:, None]
        self.null_terms = find_last_entries(null_space.vectors)
        redundant = np.append(self.null_terms, np.flatnonzero(~system.is_active))
        self.redundant = redundant[:0] if system.has_ridge else np.sort(redundant)

    def _find_null_space(self) -> NullSpace:
        system, count = self.system, len(self.system.scale)
        if self.preconditioner is not None:
            return NullSpace.make_empty(count, self.preconditioner.min_eigenvalue)
        if not system.has_ridge:
            return find_null_space(system)
        eigenvalue = float(system.penalty[system.is_active].min(initial=1.0))
        if eigenvalue < _SAFE_EIGENVALUE:
            probe = run_probe(system, self.multiply, self.projector, system.storage_error)
            eigenvalue = probe.min_eigenvalue if probe.remainder is None else eigenvalue
        if eigenvalue < _SAFE_EIGENVALUE:
            null_space = find_null_space(system)
            if null_space.min_eigenvalue > EPSILON or null_space.weak_vectors is not None:
                return null_space
        return NullSpace.make_empty(count, eigenvalue)

    def add_penalty(
        self, point: Float64Array, gradient: Float64Array
    ) -> tuple[Float64Array | float, Float64Array]:
        """Return the ridge penalty at `point`, and `gradient` plus half the penalty's gradient."""
        if not self.system.has_ridge:
            return 0.0, gradient
        scaled = self._penalty_projector.remove_span(self._root_penalty * point)
        return dot_columns(scaled, scaled), gradient + self._root_penalty * scaled

    def multiply(self, direction: Float64Array) -> tuple[Float64Array, Float64Array]:
        """The Operator of the system."""
        squares, product = self.system.multiply_gram(direction)
        penalty, product = self.add_penalty(direction, product)
        return squares + penalty, self.projector.remove_span(product)

    def precondition(self, residual: Float64Array) -> Float64Array:
        if self.preconditioner is None:
            return residual * self._diagonal_preconditioner
        return self.preconditioner.solve(residual)

    def compute_null_component(self, coefficients: Float64Array) -> RealArray:
        """Return what to subtract from `coefficients` for the solution that `redundant` selects."""
        system, transform = self.system, self.system.transform
        terms, vectors = self.null_terms, scale_rows(self.null_space.vectors, system.scale)
        if transform.terms.degree > 1 and not system.has_ridge:
            # A term that is constant in shifted variables is a relation among unshifted terms.
            constant = np.flatnonzero(~system.is_active)
            unit_vectors = sparse.eye_array(len(system.scale), format="csc")[:, constant]
            terms, vectors = (
                np.append(terms, constant),
                sparse.hstack([vectors, unit_vectors], "csc"),
            )
        if not len(terms) or self.null_space.involved is not None:
            return 0.0
        constants, directions, slopes = -(system.center @ vectors), vectors, coefficients[1:]
        if transform.terms.degree > 1:
            dense = np.vstack([constants, vectors.toarray()])
            dense = transform.translate_coefficients(dense, transform.unshifted)
            directions = sparse.csc_array(dense[1:])
            slopes = transform.translate_coefficients(coefficients, transform.unshifted)[1:]
        if system.problem.options.redundant == "share" or system.has_ridge:
            exponent = transform.design_exponent[1:]
            units = np.ldexp(1.0, np.clip(np.median(exponent).astype(int) - exponent, -900, 900))
            projector = Projector(scale_rows(directions, units))
            multiples = projector.compute_coefficients(slopes * units[:, None])
        else:
            multiples = splu(directions[terms]).solve(slopes[terms])
        return np.vstack([constants @ multiples, vectors @ multiples])

    def compute_null_vectors(self) -> Float64Array | None:
        """Return Solution.null_vectors for the first few redundant terms."""
        system, transform = self.system, self.system.transform
        terms = self.redundant[:MAX_REPORTED_RELATIONS]
        if not len(terms):
            return None
        slopes = np.zeros((len(system.scale), len(terms)))
        slopes[terms, np.arange(len(terms))] = 1.0
        varying = np.flatnonzero(system.is_active[terms])
        points = self.null_space.vectors[:, : len(varying)].toarray()
        slopes[:, varying] = points * system.scale[:, None]
        shifted = np.vstack([-system.center @ slopes, slopes])
        vectors = transform.translate_coefficients(shifted, transform.unshifted)
        shifted[0] = np.abs(system.center) @ np.abs(slopes)
        magnitudes = transform.translate_coefficients(np.abs(shifted), transform.unshifted)
        vectors[np.abs(vectors) <= 1e-9 * np.abs(magnitudes)] = 0.0
        vectors /= vectors[1 + terms, np.arange(len(terms))]
        exponent = transform.design_exponent
        return np.asarray(np.ldexp(vectors, exponent[1 + terms] - exponent[:, None]))
