"""From what users hold to tables that kernels read."""
