"""Absorbed effects in C++. See EffectKernels."""

from gramfit._cpp import effects as compiled
from gramfit.kernels.effects_protocol import CellGroups, LaplacianFactor

subtract_effects = compiled.subtract_effects
label_components = compiled.label_components
group_cells = compiled.group_cells
apply_schur = compiled.apply_schur
compute_schur_matrix = compiled.compute_schur_matrix
solve_laplacian = compiled.solve_laplacian


def factorize_laplacian(groups: CellGroups) -> LaplacianFactor:
    return LaplacianFactor(*compiled.factorize_laplacian(groups))
