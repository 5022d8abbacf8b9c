"""Solvers over any kernel set: the choice of precision, the rank decision and stopping rules."""
