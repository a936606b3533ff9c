"""The dimerisation of STAT5A and STAT5B, after Boehm et al. (2014), J. Proteome Res. 13:5685.

The equations, the 48 measurements and the fitted parameters are theirs, restated from the SBML and
PEtab files of Benchmarking-Initiative/Benchmark-Models-PEtab (commit 4d20850; BSD-3, with a note
that other terms may apply to a model's data). The functions take `numpy` or `jax.numpy` as `xp`.
"""

import numpy as np

CYTOPLASM, NUCLEUS = 1.4, 0.45  # volumes
RATIO, SPEC_C17 = 0.693, 0.107
Y0 = np.array([207.6 * RATIO, 207.6 * (1 - RATIO), 0, 0, 0, 0, 0, 0])

# The estimated parameters at the optimum: six rates, then the deviation of each observable.
NOMINAL = {
    "Epo_degradation_BaF3": 0.026982514033029,
    "k_exp_hetero": 1.00067973851508e-05,
    "k_exp_homo": 0.006170228086381,
    "k_imp_hetero": 0.0163679184468,
    "k_imp_homo": 97749.3794024716,
    "k_phos": 15766.5070195731,
    "sd_pSTAT5A_rel": 3.85261197844677,
    "sd_pSTAT5B_rel": 6.59147818673419,
    "sd_rSTAT5A_rel": 3.15271275648527,
}
LOG_LIKELIHOOD = -138.22199693517703  # there, by AMICI

# The time, then pSTAT5A_rel, pSTAT5B_rel and rSTAT5A_rel.
_DATA = np.array(
    [
        [0.0, 7.90107299873911, 4.59653334288927, 14.7231682180584],
        [2.5, 66.3634939682528, 29.6345459874189, 33.762342293107],
        [5.0, 81.1713239165337, 46.0438064695701, 36.7998512942493],
        [10.0, 94.7303080627876, 81.9747336191685, 49.7176022859654],
        [15.0, 95.1164830493244, 80.5716092952489, 46.9281200952955],
        [20.0, 91.44171655392, 79.0357196371442, 47.8365745550135],
        [30.0, 91.2570992263545, 75.6723803658298, 46.9287272497385],
        [40.0, 93.672297840992, 71.6247198618303, 40.5977529351181],
        [50.0, 88.754232823019, 69.0628632755742, 43.783663885071],
        [60.0, 85.2697032178279, 67.1473843168934, 44.4573876523855],
        [80.0, 81.1323953369608, 60.8994762938824, 41.3271592618297],
        [100.0, 76.135928475796, 54.8092577721492, 41.0627332148332],
        [120.0, 65.2480591250229, 43.9812899778025, 39.2358300289377],
        [160.0, 42.5996587097166, 29.7714581636675, 36.6194605442418],
        [200.0, 25.1577975445976, 20.089016562771, 34.8937144010561],
        [240.0, 15.4301823994994, 10.961845166698, 32.2110771608676],
    ]
)
TIMES, MEASURED = _DATA[:, 0], _DATA[:, 1:]


def rhs(t, y, rates, xp=np):
    """Two monomers, their three phosphorylated dimers, and those dimers in the nucleus."""
    a, b, ab, aa, bb, nuclear_aa, nuclear_ab, nuclear_bb = y
    degradation, export_hetero, export_homo, import_hetero, import_homo, phosphorylation = rates
    k = phosphorylation * 1.25e-7 * xp.exp(-degradation * t)
    made_aa, made_ab, made_bb = k * a * a, k * a * b, k * b * b
    in_aa, in_ab, in_bb = import_homo * aa, import_hetero * ab, import_homo * bb
    out_aa, out_bb = export_homo * nuclear_aa, export_homo * nuclear_bb
    out_ab, volumes = export_hetero * nuclear_ab, CYTOPLASM / NUCLEUS
    return xp.stack(
        [
            (2 * out_aa + out_ab) / volumes - 2 * made_aa - made_ab,
            (2 * out_bb + out_ab) / volumes - 2 * made_bb - made_ab,
            made_ab - in_ab,
            made_aa - in_aa,
            made_bb - in_bb,
            volumes * in_aa - out_aa,
            volumes * in_ab - out_ab,
            volumes * in_bb - out_bb,
        ]
    )


def log_likelihood(ys, deviations, xp=np):
    """Of the measurements, given the states at `TIMES` and normal noise."""
    a, b, ab, aa, bb = ys.T[:5]
    active_a, active_b = ab + 2 * SPEC_C17 * aa, ab + 2 * (1 - SPEC_C17) * bb
    all_a, all_b = active_a + SPEC_C17 * a, active_b + (1 - SPEC_C17) * b
    observed = 100 * xp.stack([active_a / all_a, active_b / all_b, all_a / (all_a + all_b)], 1)
    variances = deviations[None] ** 2
    return -(xp.log(2 * np.pi * variances) + (observed - MEASURED) ** 2 / variances).sum() / 2
