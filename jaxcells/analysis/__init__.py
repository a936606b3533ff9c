"""The dynamics of cells and fields: Jacobians, fixed points and Lyapunov exponents."""
