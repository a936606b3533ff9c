"""What tracing a Flax module shows: its params, whether it needs a batch axis, and a key."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxcells._jax.dependence import shapes_and_sources
from jaxcells.core.calling import compiled
from jaxcells.core.checks import leaf_shapes, name_of
from jaxcells.core.contents import cached_by_contents
from jaxcells.core.inputs import InputSpec
from jaxcells.core.mapping import PerSample
from jaxcells.core.types import DType, Params, PyTree, Shape, State
from jaxcells.interop.flax.adapter import PADDING, SWITCHES, Adapter, RefusalError
from jaxcells.interop.flax.mixing import check_samples_apart

_SOME = 7  # samples, to see whether the module keeps a batch axis
_MANY = 1031  # vectors, to see whether it mixes them: a prime above any usual dilation
# Stand-ins for an axis of any length. A module may have a greatest length, a least, or a divisor.
_LENGTHS = 8, 16, 4, 240, 480


class Example(NamedTuple):
    """A keyword with which the module is drawn and tried. Pickles name this class."""

    name: str
    per_sample: bool
    structure: Any
    leaves: tuple[Any, ...]  # for an array, the `ShapeDtypeStruct` of what one sample sees

    @classmethod
    def of(cls, name: str, value: Any) -> "Example":
        """From the keyword as a call would give it, with one batch axis in a `PerSample`."""
        own = isinstance(value, PerSample)
        leaves, structure = jax.tree.flatten(value.value if own else value)
        shapes = (
            ShapeDtypeStruct(a.shape[own:], a.dtype) if hasattr(a, "dtype") else a for a in leaves
        )
        return cls(name, own, structure, tuple(shapes))


class Findings(NamedTuple):
    """What a first call shows. Pickles name this class."""

    params: tuple[tuple[str, Shape], ...]
    structure: Any  # of the params
    results: tuple[Shape, ...]
    takes_key: bool
    trains_state: bool

    @classmethod
    def of(cls, params: Params, result: PyTree, takes_key: bool, trains_state: bool) -> "Findings":
        """With nothing in it that cannot be hashed."""
        shapes, results = leaf_shapes(params), map(np.shape, jax.tree.leaves(result))
        structure = jax.tree.structure(params)
        return cls(tuple(shapes.items()), structure, tuple(results), takes_key, trains_state)


@dataclasses.dataclass(frozen=True)
class Probe:
    """A module with an input of zeros behind `axes`. Pickles name this class."""

    adapter: Adapter
    spec: InputSpec
    examples: tuple[Example, ...]
    axes: Shape
    length: int = _LENGTHS[0]  # of each axis that may have any

    def init(self, key: Array, dtype: DType) -> Params:
        """The params."""
        if self.adapter.param_shapes() is not None:
            return self._init_on(key, None, dtype)
        return self._draw(key, dtype=jax.dtypes.canonicalize_dtype(dtype).name)

    def first_carry(self, params: Params, key: Array) -> State:
        """What `initialize_carry` returns."""
        return self.adapter.first_carry(params, key, self._input_shape)

    def checked_carry(self, params: Params, key: Array) -> tuple[State, bool]:
        """The shapes of the first carry, and whether it is made from the params."""
        carry, (from_params, random) = shapes_and_sources(self.first_carry, params, key)
        if random:
            raise RefusalError(
                f"{self.adapter.name}: the module draws its first carry at random, but an initial "
                "state gets no key. Expected a fixed carry_init; pass any other as the state."
            )
        return carry, from_params

    def findings(self) -> Findings:
        """Trace a first call with a key, in which a module does the most."""
        adapter = self.adapter
        key, *args = jax.eval_shape(lambda: (jax.random.key(0), self._zeros()))
        if (params := adapter.param_shapes()) is None:
            params, (_, from_input) = shapes_and_sources(self._init_on, key, *args)
            if from_input:
                raise RefusalError(
                    f"{adapter.name}: the module computes its first params from its input, of "
                    "which setup has none. Expected initialisers that read only its shape."
                )
        trains_state, held_off = False, list[str]()
        if adapter.is_cell:
            carry, trains_state = self.checked_carry(params, key)
            args.insert(0, carry)

        def call(key: Array, params: Params, *args: PyTree) -> PyTree:
            result, held_off[:] = adapter.call(params, key, args, self.context())
            if adapter.is_cell and not (isinstance(result, tuple) and len(result) == 2):
                raise RefusalError(
                    f"{adapter.name}: expected a module with initialize_carry to return "
                    f"(carry, y), got {name_of(result)}."
                )
            return result

        result, (random, *_) = shapes_and_sources(call, key, params, *args)
        # A switch may do more than draw, and a keyword may make another call draw.
        open_ended = (adapter.keywords or adapter.takes_any) and adapter.may_draw
        unseen = SWITCHES.keys() & adapter.parameters or open_ended
        return Findings.of(params, result, bool(random or held_off or unseen), trains_state)

    def arguments(self) -> tuple[Params, tuple[PyTree, ...], dict[str, Any]]:
        """The shapes of a call's params and positional arguments, and of the samples' keywords."""

        def make(key: Array) -> tuple[Params, tuple[PyTree, ...], dict[str, Any]]:
            params, x = self._init_on(key, self._zeros()), self._zeros()
            own = {e.name: self.context()[e.name] for e in self.examples if e.per_sample}
            return params, (self.first_carry(params, key), x) if self.adapter.is_cell else (x,), own

        return jax.eval_shape(lambda: make(jax.random.key(0)))

    @compiled  # The compiler drops the call, and only draws.
    def _draw(self, key: Array, *, dtype: str) -> Params:
        return self._init_on(key, self._zeros(), jnp.dtype(dtype))

    def _init_on(self, key: Array, x: PyTree, dtype: DType = jnp.float32) -> Params:
        return self.adapter.init(key, dtype, x, self._input_shape, self.context())

    def _zeros(self) -> PyTree:
        parts = tuple(
            dataclasses.replace(part, shape=tuple(size or self.length for size in part.shape))
            for part in self.spec.parts
        )
        return InputSpec(self.spec.structure, parts).full(0, jnp.float32, self.axes)

    def _input_shape(self, module: Any) -> Shape:
        """Of a pytree, that of the first part with the cell's number of feature axes."""
        shapes: list[Any] = [part.shape for part in self.spec.parts]
        if not self.spec.is_one_array:
            try:
                rank = module.num_feature_axes
            except (AttributeError, NotImplementedError):
                rank = 1
            shapes = [shape for shape in shapes if len(shape) == rank] + [(1,) * rank]
        return self.axes + shapes[0]

    def context(self) -> dict[str, Any]:
        """The keywords, with ones for each array."""

        def one(leaf: Any, axes: Shape) -> Any:
            if not isinstance(leaf, ShapeDtypeStruct):
                return leaf
            return jnp.ones(axes + leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

        context = {
            name: jax.tree.unflatten(structure, [one(leaf, self.axes * own) for leaf in leaves])
            for name, own, structure, leaves in self.examples
        }
        if self.spec.is_exact:
            return context
        return context | self.adapter.padding(jnp.ones((*self.axes, self.length), bool), False)


def probed(
    adapter: Adapter, spec: InputSpec, context: Mapping[str, Any], batched: bool | None
) -> tuple[Probe, Findings]:
    """How to call the module on one sample, and what it then does.

    A number stands in for each keyword that the module requires and `context` lacks.
    """
    params = adapter.param_shapes()
    required = {name for name, taken in adapter.keywords.items() if taken.default is taken.empty}
    known = {*context, *(() if spec.is_exact else PADDING)}
    guessed = dict.fromkeys(required - known, ShapeDtypeStruct((), jnp.float32))
    examples = tuple(Example.of(*item) for item in sorted((guessed | dict(context)).items()))
    probe = Probe(adapter, spec, examples, (1,) if batched else ())
    try:
        axes, length, found = (_cached_trial if params is None else _trial)((probe, batched))
        return dataclasses.replace(probe, axes=axes, length=length), found
    except RefusalError:
        raise
    except Exception as error:
        if not guessed or params is None or (batched is None and not _is_flat(spec)):
            names = ", ".join(sorted(guessed))
            advice = f", or an example of {names} in context=" if guessed else ""
            advice += ", such as (None, n) for a sequence" * _is_flat(spec)
            raise ValueError(
                f"{adapter.name}: expected an input_size that the module can take{advice}, got "
                f"{name_of(error)}: {error}"
            ) from error
    # The params are known, and each call checks the rest, so the first can do without a trial.
    key = jax.eval_shape(jax.random.key, 0)
    trains_state = adapter.is_cell and probe.checked_carry(params, key)[1]
    takes_key = adapter.may_draw or bool(SWITCHES.keys() & adapter.parameters)
    return probe, Findings.of(params, None, takes_key, trains_state)


def _trial(given: tuple[Probe, bool | None]) -> tuple[Shape, int, Findings]:
    """The axes to add, a length that the module takes, and what it does with them."""
    probe, batched = given
    errors = []
    for length in _LENGTHS[: 1 if probe.spec.is_exact else None]:
        sized = dataclasses.replace(probe, length=length)
        try:
            axes, found = _choice(sized) if batched is None else (probe.axes, sized.findings())
        except RefusalError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        if probe.spec.is_exact or all(map(math.prod, found.results)):  # A window may not fit yet.
            break
    else:
        raise errors[0] if errors else ValueError("its output is empty")
    sized = dataclasses.replace(sized, axes=axes)
    if not probe.spec.is_exact:
        others = (attempt(sized, length=other) for other in _LENGTHS if other != length)
        if (other := next(filter(None, others), None)) is None or other.params != found.params:
            raise RefusalError(
                f"{probe.adapter.name}: got None in input_size, but the module's params depend on "
                "that length, or it takes no other. Expected the length in its place."
            )
    if axes and batched is None:
        check_samples_apart(dataclasses.replace(sized, axes=(_SOME,)))
        # A dilated window reaches nothing in a short axis, and many vectors cost little.
        if _is_flat(probe.spec) and attempt(sized, axes=(_MANY,)):
            check_samples_apart(dataclasses.replace(sized, axes=(_MANY,)))
    return axes, length, found


_cached_trial = cached_by_contents(_trial)  # Linen's compact methods wrap anew at every call.


def _choice(bare: Probe) -> tuple[Shape, Findings]:
    """A batch of one for a module that keeps a batch axis, unless a bare vector does as well.

    Both can run without an error: `x.reshape(len(x), -1)` takes the rows of an image for samples.
    """
    if many := attempt(bare, axes=(_SOME,)):
        kept = [shape[:1] == (_SOME,) for shape in many.results]
        if _is_flat(bare.spec) and (found := attempt(bare)):
            expected = tuple((_SOME, *shape) for shape in found.results)
            if not all(kept) or (found.params, expected) == (many.params, many.results):
                return (), found
        if any(kept) and (found := attempt(bare, axes=(1,))) and found.params == many.params:
            pairs = zip(found.results, many.results, strict=False)
            grew = [math.prod(few) * _SOME == math.prod(more) for few, more in pairs]
            if all(kept) and all(grew):
                return (1,), found
            if any(grew) and not all(kept):
                raise RefusalError(
                    f"{bare.adapter.name}: cannot tell whether the module wants a batch axis, "
                    "which only some of its outputs keep. Expected batched=True or False."
                )
    return (), bare.findings()


def attempt(probe: Probe, **changes: Any) -> Findings | None:
    """The findings with other axes or another length; None if the module cannot take those."""
    try:
        return dataclasses.replace(probe, **changes).findings()
    except RefusalError:
        raise
    except Exception:  # Whatever the module raises for a shape that it was not written for.
        return None


def _is_flat(spec: InputSpec) -> bool:
    return all(len(part.shape) <= 1 for part in spec.parts)
