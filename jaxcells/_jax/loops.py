"""A scan that computes ahead of the loop whatever is the same in every step.

A gradient keeps what each step computed. From jax 0.12.2 that includes what is computed from the
weights alone, such as a transpose, and so there would be a copy of the weights for every step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.source_info_util import current_name_stack, user_context
from jax.sharding import AbstractMesh, Sharding, get_abstract_mesh

from jaxcells._jax.jaxprs import Interpreter, bind, scan_counts
from jaxcells._jax.values import PyTree

Body = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


def scan(body: Body, first: PyTree, xs: PyTree, **options: Any) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, with its options. With `checkpoint`, a gradient computes each step again."""
    return _Hoisting({}).scan(body, first, xs, **options)


def hoisted(eqn: core.JaxprEqn, *args: Array) -> Sequence[Array]:
    """The results of an equation of `jax.lax.scan`, by way of `scan`."""
    return _Hoisting({}).apply(eqn, *args)


class _Origin(NamedTuple):
    value: Array  # held, so that its id is not reused
    depth: int  # how many loops it lies in
    eqn: core.JaxprEqn | None = None
    args: Sequence[Array] = ()


@dataclasses.dataclass(frozen=True)
class _Hoisting(Interpreter):
    """Puts each equation in the outermost loop that has all of its operands."""

    around: tuple[Any, ...] = ()  # the trace around each open loop, from the outermost
    origins: dict[int, _Origin] = dataclasses.field(default_factory=dict)  # by the value's id
    mesh: AbstractMesh = dataclasses.field(default_factory=get_abstract_mesh)

    def scan(
        self, body: Body, first: PyTree, xs: PyTree, checkpoint: bool = False, **options: Any
    ) -> tuple[PyTree, PyTree]:
        with core.take_current_trace() as trace:
            around = *self.around, trace

        def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            traced, shapes = jax.make_jaxpr(body, return_shape=True)(carry, x)
            args = jax.tree.leaves((carry, x))
            origins = self.origins | {id(arg): _Origin(arg, len(around)) for arg in args}
            results = dataclasses.replace(self, around=around, origins=origins).call(traced, *args)
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        chosen = body if jax.config.values["jax_disable_jit"] else step  # to see numbers then
        chosen = jax.checkpoint(chosen, prevent_cse=False) if checkpoint else chosen
        return jax.lax.scan(chosen, first, xs, **options)

    def apply(self, eqn: core.JaxprEqn, *args: Array) -> Sequence[Array]:
        here = len(self.around)
        depths = (self.origins[id(arg)].depth for arg in args if id(arg) in self.origins)
        # A gradient cannot carry a value from under another mesh, such as a solve's, into the loop.
        with eqn.ctx.manager:
            stays = eqn.effects or get_abstract_mesh() != self.mesh
        depth = here if stays else max(depths, default=0)
        if depth < here:
            with core.set_current_trace(self.around[depth]):
                return dataclasses.replace(self, around=self.around[:depth]).apply(eqn, *args)
        scope = current_name_stack() + eqn.source_info.name_stack
        with eqn.ctx.manager, user_context(eqn.source_info.traceback, name_stack=scope):
            if depth and _is_plain_call(eqn):
                return self.call(eqn.params["jaxpr"], *args)
            if eqn.primitive.name == "scan":
                results = self.nested(eqn, args)
            else:
                results = bind(eqn, *(self.operand(eqn, arg) for arg in args))
        for result in results:
            self.origins.setdefault(id(result), _Origin(result, depth, eqn, args))
        return results

    def nested(self, eqn: core.JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        params, (shared, carried) = eqn.params, scan_counts(eqn)
        consts, rest = args[:shared], list(args[shared:])

        def body(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            results = core.jaxpr_as_fun(params["jaxpr"])(*consts, *carry, *x)
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        return jax.tree.leaves(self.scan(body, rest[:carried], rest[carried:], **options))

    def operand(self, user: core.JaxprEqn, value: Array) -> Array:
        """`value`, or what stands for it inside a loop that it was moved out of."""
        _, depth, eqn, args = self.origins.get(id(value), _Origin(value, 0))
        if eqn is None or depth == len(self.around):
            return value
        # A sum keeps nothing, and with its bias broadcast ahead a GRU's gradient is half as fast.
        if eqn.primitive.name == "broadcast_in_dim" and user.primitive.name == "add":
            return bind(eqn, *(self.operand(user, arg) for arg in args))[0]
        if getattr(value, "dtype", None) not in (jnp.bfloat16, jnp.float16):
            return value
        # Weights that were cast to 16 bits still sum their gradient over the steps in 32.
        with core.set_current_trace(self.around[depth]):
            wide = jax.lax.convert_element_type(value, jnp.float32)
        return _with_tangent_of(value, wide)


def _is_plain_call(eqn: core.JaxprEqn) -> bool:
    shardings = *eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())
    return eqn.primitive.name == "jit" and not any(isinstance(s, Sharding) for s in shardings)


@jax.custom_jvp
def _with_tangent_of(value: Array, wide: Array) -> Array:
    return value


_with_tangent_of.defjvp(lambda values, changes: (values[0], changes[1].astype(values[0].dtype)))
