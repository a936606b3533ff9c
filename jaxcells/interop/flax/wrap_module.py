"""`as_layer`: a module of Flax as a layer."""

from collections.abc import Mapping
from typing import Any

from flax import linen, nnx

from jaxcells.core.checks import check_flag
from jaxcells.core.inputs import InputSpec
from jaxcells.core.layer import Layer
from jaxcells.interop.flax.linen_adapter import LinenAdapter
from jaxcells.interop.flax.modules import FlaxCell, FlaxLayer
from jaxcells.interop.flax.nnx_adapter import NNXAdapter
from jaxcells.interop.flax.probe import probed
from jaxcells.interop.flax.sequences import FlaxSequenceLayer


def as_layer(
    module: linen.Module | nnx.Module,
    input_size: Any,
    *,
    context: Mapping[str, Any] | None = None,
    batched: bool | None = None,
) -> Layer:
    """A Linen or an NNX module as a layer, whose params are the module's, by its own names.

    A module with `initialize_carry` becomes a `Cell` whose state is the carry, and any other a
    stateless layer. Either takes any batch axes, and runs the module on each sample alone. Dropout
    is on only when the call has a `key`. Keyword-only parameters of `__call__` are the context.

    `setup` draws the params of a Linen module, and returns the present weights of an NNX one. All
    else about an NNX module is read now, and its variables that are no `nnx.Param` are constants.

    Args:
        module: The module.
        input_size: One sample's input: a number of features, a shape, or a pytree of
            `jax.ShapeDtypeStruct`. None in a shape, or a symbolic size in a struct, is an axis of
            any length. With `(None, n)`, the layer reads sequences, and takes `lengths` and `mask`.
        context: Examples of the keywords whose shapes the module needs to know, as a call would
            give them. A `PerSample` has one batch axis.
        batched: Whether the module is given a sample as a batch of one. By default it is, if its
            outputs keep a leading batch axis and its input is more than a vector or needs one.
            It is then run at random params, to check that it keeps the samples of a batch apart.

    Raises:
        ValueError: If the module cannot take that input, mixes along the axis that was added
            for it, has params that depend on a None, or keeps a state of its own: batch statistics
            that move, a cache, or sown values.

    Example:
        >>> from flax import linen
        >>> from jaxcells.interop.flax import as_layer
        >>> model = jc.Chain(jc.GRUCell(2, 4), as_layer(linen.Dense(2), 4))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> jax.tree.map(np.shape, params["layer_1"])  # Flax's names and layout
        {'bias': (2,), 'kernel': (4, 2)}
        >>> model(params, state, jnp.ones((3, 2)))[0].shape
        (3, 2)
    """
    if not isinstance(module, linen.Module | nnx.Module) or not callable(module):
        raise TypeError(
            f"as_layer: expected an instance of a Linen or an NNX module with a __call__, "
            f"got {module if isinstance(module, type) else type(module).__name__}."
        )
    if batched is not None:
        check_flag("as_layer", batched=batched)
    spec = InputSpec.of("as_layer", input_size)
    if input_size is None or any((size or 0) < 0 for part in spec.parts for size in part.shape):
        raise ValueError(f"as_layer: expected an input_size of known sizes, got {input_size!r}.")
    adapter = LinenAdapter(module) if isinstance(module, linen.Module) else NNXAdapter(module)
    if adapter.is_cell and not spec.is_exact:
        raise ValueError(
            f"{adapter.name}: got None in the input_size {input_size!r} of a cell. Expected the "
            "sizes of one step, without the axis of time."
        )
    given = (context or {}).keys()
    if unknown := given - (given - adapter.withheld if adapter.takes_any else {*adapter.keywords}):
        raise TypeError(
            f"{adapter.name}: got {sorted(unknown)} in context; expected only keyword-only "
            f"parameters of __call__, which are {sorted(adapter.keywords)}."
        )
    kind = FlaxCell if adapter.is_cell else FlaxLayer if spec.is_exact else FlaxSequenceLayer
    return kind(*probed(adapter, spec, context or {}, batched))
