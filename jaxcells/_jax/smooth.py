"""The primitives that are known not to jump. Any other may, so no derivative is taken across it."""

from collections.abc import Iterable, Iterator

import jax.numpy as jnp

from jaxcells._jax.graph import Graph, Labels, Node, ancestors
from jaxcells._jax.jaxprs import CUSTOM_RULES
from jaxcells._jax.kinds import is_jump, jumps_within

ELEMENTWISE = """acos acosh acospi add add_any asin asinh asinpi atan atanh atanpi bessel_i0e
    bessel_i1e cbrt complex conj convert_element_type cos cosh cospi digamma div erf erf_inv erfc
    exp exp2 exp2m1 expm1 fma fmuladd igamma igamma_grad_a igammac imag integer_pow lgamma log log1p
    log2 log2p1 logistic mul neg one_minus_square polygamma polynomial pow random_gamma
    random_gamma_grad real reduce_precision regularized_incomplete_beta rsqrt sin sinh sinpi sqrt
    square sub tan tanh tanpi zeta Ldexp"""
_MOVES = """broadcast_in_dim broadcast_to concatenate copy device_put dynamic_slice
    dynamic_update_slice gather layout_constraint name optimization_barrier pad relayout reshape
    reshard rev scatter select_n sharding_constraint slice split squeeze stack stage stop_gradient
    tie tile transpose unstack with_memory_space_constraint zeros_like CheckpointName"""
_SUMS = """conv_general_dilated cumlogsumexp cumprod cumsum dot_general fft ragged_dot_general
    reduce_prod reduce_sum reduce_window_sum scatter-add scatter-mul scatter-sub Einsum"""
_LINEAR_ALGEBRA = """cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg
    householder_product linear_call lu ormqr qr schur spsolve svd symmetric_product triangular_solve
    tridiagonal tridiagonal_solve CustomRoot bcoo_dot_general bcoo_dot_general_sampled bcoo_extract
    bcoo_sort_indices bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose
    bcsr_dot_general bcsr_extract bcsr_todense coo_matmat coo_matvec coo_todense csr_matmat
    csr_matvec csr_todense todense"""
_COLLECTIVES = """all_gather all_gather_invariant all_gather_reduced all_to_all pbroadcast ppermute
    preduced psum psum_invariant pvary reduce_scatter unreduced_psum unreduced_reduce_scatter"""
# A nested solve is an operation. A lookup's jumps are stops.
_OURS = """jaxcells_finite_part jaxcells_operation jaxcells_sparse jaxcells_spoilt jaxcells_times
    lookup"""
# These change only at single points, or have no result.
_HARMLESS = "eq eq_to is_finite ne check debug_callback debug_print inspect_sharding"

SMOOTH = frozenset(
    " ".join([ELEMENTWISE, _MOVES, _SUMS, _LINEAR_ALGEBRA, _COLLECTIVES, _OURS, _HARMLESS]).split()
)
# Continuous, with a slope that jumps.
KINKED = frozenset(
    """abs clamp cummax cummin max min pmax pmin reduce_max reduce_min reduce_window_max
    reduce_window_min scatter-max scatter-min sort""".split()  # noqa: SIM905
)
_LOOPS = ("scan", "while")
_WRAPPERS = ("composite", "custom_partitioning", "custom_vmap_call", "reduce", "shard_map")


def not_known_smooth(graph: Graph, moving: Labels) -> list[Node]:
    """What may jump unseen, as a perturbation of the inputs `moving` changes when it is reached.

    Left out are the comparisons and roundings of `is_jump`, in loops too, which are known to jump;
    and functions with a custom derivative, which is taken at its word.
    """
    live = ancestors(graph.results, through_stop_gradient=False)
    return [n for n in _unknown(live) if n.sources & {"t", "y"} and n.sources & moving]


def _unknown(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        # A function of whole numbers jumps only where they do.
        if node.eqn is None or node.name in CUSTOM_RULES or not any(map(_is_inexact, node.args)):
            continue
        if node.name in _LOOPS or (node.name in _WRAPPERS and not jumps_within(node.eqn)):
            yield from _unknown(node.inside)
        elif not (node.name in SMOOTH | KINKED or is_jump(node.eqn)) or _sorts_by_key(node):
            yield node


def _is_inexact(node: Node) -> bool:
    return bool(node.sources) and jnp.issubdtype(getattr(node.aval, "dtype", float), jnp.inexact)


def _sorts_by_key(node: Node) -> bool:
    """Sorted numbers are continuous, but not what is sorted along with them, as in `argsort`."""
    return node.name == "sort" and len(node.args) > 1
