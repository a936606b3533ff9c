"""Fields, and the cells that join them to the solver."""
