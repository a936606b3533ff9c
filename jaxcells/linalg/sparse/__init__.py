"""Sparse matrices whose pattern is fixed while tracing, and their direct solves."""
