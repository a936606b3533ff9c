"""Checks for any cell or solve, your own included. They need no test runner and no reference."""

from jaxcells.testing.check import check_cell
from jaxcells.testing.solve import check_solve

__all__ = ["check_cell", "check_solve"]
