"""Solving ODEs and differentiating the solutions. Nothing here knows of cells."""
