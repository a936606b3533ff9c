"""Stiff solves beside other solvers, at equal achieved error."""
