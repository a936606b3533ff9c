"""The linear recurrent unit."""

import numpy as np

import jaxcells as jc
from tests.conformance.case import Case


def lru(params, h, x):
    b, c = (params[f"weight_{n}_real"] + 1j * params[f"weight_{n}_imag"] for n in ("ih", "ho"))
    modulus, phase = np.exp(-np.exp(params["nu_log"])), np.exp(params["theta_log"])
    h = modulus * (np.cos(phase) + 1j * np.sin(phase)) * h + np.exp(params["gamma_log"]) * (b @ x)
    return (c @ h).real + params["weight_io"] @ x + params.get("bias_io", 0), h


CASES = [
    Case(jc.LRUCell(2, 3), lru),
    Case(jc.LRUCell(2, 3, output_size=4, use_bias=True), lru),
]
