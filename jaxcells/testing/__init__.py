"""Checks for any cell, your own included. They need no test runner and no reference."""

from jaxcells.testing.check import check_cell

__all__ = ["check_cell"]
