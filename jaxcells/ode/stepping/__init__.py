"""Taking steps: the loops, step control and dense output."""
