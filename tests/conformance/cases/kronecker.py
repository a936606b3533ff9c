"""The Kronecker recurrent unit, with its recurrent matrix formed by `numpy.kron`."""

import functools

import jax
import numpy as np

import jaxcells as jc
from tests.conformance.case import Case


def equations(params, h, x):
    def matrix(name):
        return params[f"{name}_real"] + 1j * params[f"{name}_imag"]

    count = sum(name.startswith("weight_hh") for name in params) // 2
    recurrent = functools.reduce(np.kron, [matrix(f"weight_hh_{k}") for k in range(count)])
    z = recurrent @ h + matrix("weight_ih") @ x
    h = np.maximum(0, np.abs(z) + params.get("bias", 0)) * np.exp(1j * np.angle(z))
    return params["weight_ho"] @ np.concatenate([h.real, h.imag]) + params.get("bias_ho", 0), h


# With the default bias of zero, modReLU would be the identity.
CASES = [
    Case(jc.KroneckerCell(2, 4, init_bias=jax.nn.initializers.normal(0.3)), equations),
    Case(jc.KroneckerCell(2, 3, output_size=2, use_bias=False), equations),
]
