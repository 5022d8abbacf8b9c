"""Standard errors, tests and intervals, from the factor of the moments."""
