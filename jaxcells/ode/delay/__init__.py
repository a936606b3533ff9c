"""Delay equations: one solve, whose steps read the dense output of earlier ones."""
