"""S5, as a real system that SciPy's matrix exponential advances."""

import numpy as np
from scipy.linalg import expm

import jaxcells as jc
from tests.conformance.case import Case


def s5(p, h, x, *, dt):
    real, imag, size = np.diag(p["lambda_real"]), np.diag(p["lambda_imag"]), len(h)
    slopes = np.block([[real, -imag, p["weight_ih_real"]], [imag, real, p["weight_ih_imag"]]])
    slopes = np.tile(np.exp(p["log_step"]), 2)[:, None] * slopes
    held = np.pad(slopes, [(0, len(x)), (0, 0)])
    u, v, _ = np.split(expm(dt * held) @ np.hstack([h.real, h.imag, x]), [size, 2 * size])
    y = 2 * (p["weight_ho_real"] @ u - p["weight_ho_imag"] @ v) + p["weight_io"] * x
    return y + p["bias_io"], u + 1j * v


CASES = [Case(jc.S5Cell(2, 3, dt_max=1.0, use_bias=True, train_state=True), s5)]
