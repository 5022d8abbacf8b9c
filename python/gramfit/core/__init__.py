"""Value types that every layer shares. Nothing here imports a backend or a solver."""
