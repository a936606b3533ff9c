"""Jacobians by forward mode, colouring, linear solves and Kronecker products."""
