"""Benchmark definitions, test data, timing and targets."""
