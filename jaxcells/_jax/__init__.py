"""All that leans on the insides of JAX or XLA. A new JAX should need changes here alone."""
