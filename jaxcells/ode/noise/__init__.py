"""Stochastic differential equations, by equal steps in a scan."""
