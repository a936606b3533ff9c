"""Checks for any cell or solve, your own included. They need no test runner and no reference."""

from jaxcells.testing.check import check_cell
from jaxcells.testing.fused import is_fused
from jaxcells.testing.solve import check_solve

__all__ = ["check_cell", "check_solve", "is_fused"]
