"""Two-stage least squares from the moments."""
