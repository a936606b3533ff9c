"""The option that selects the continuous adjoint."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class InterpolatingAdjoint:
    """Gradients from the adjoint equation, solved backwards along the dense output.

        λ′ = −(∂f/∂y)ᵀ λ        μ′ = −(∂f/∂θ)ᵀ λ

    The backward solve has the same methods and tolerances, and no step longer than the forward one.
    If it fails, the gradient is NaN. The dense output is recomputed from checkpoints, so memory
    grows like the root of `max_steps`. It offers first derivatives in reverse mode only, and cannot
    be combined with `mass_matrix`, `fixed_steps`, `events` or `dense`.

    Example:
        >>> def end(k):
        ...     options = {"method": jc.Tsit5(), "adjoint": jc.InterpolatingAdjoint()}
        ...     return jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1], k, **options).ys[-1]
        >>> print(f"{jax.grad(end)(1.0):.3f}")  # −exp(−k)
        -0.368
    """
