"""ODE solves beside other solvers, at equal achieved error."""

import os

# Diffrax's gradient can raise at a loose tolerance, which would end a sweep. With this it gives
# NaN instead, and saves the time of its checks. It must be set before Equinox is imported.
os.environ.setdefault("EQX_ON_ERROR", "nan")
