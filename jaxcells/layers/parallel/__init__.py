"""All steps of a sequence at once: the associative scan, and Newton's method over it."""
