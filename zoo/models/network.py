"""A family's functions tied to one set of weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo.layers.kernels import Kernels
from zoo.layers.steering import Hooks, Record, Steering
from zoo.layers.timeline import Timeline
from zoo.models.family import Config, Family, family_of
from zoo.models.state import State, as_words
from zoo.pytree import pytree, static
from zoo.weights import Dense, linear, map_named_matrices
from zoo.weights.offloaded import offloaded_in
from zoo.weights.sharding import DATA, divided, parts_stand_alone, split_of
from zoo.weights.supply import parameters


@pytree
class Network:
    """All that a compiled program needs of a model, so checkpoints of one shape share programs."""

    params: Any
    config: Config = static()
    kernels: Kernels = static()
    steering: Steering = dataclasses.field(default_factory=Steering)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def dtype(self) -> np.dtype:
        """Of the matrices."""
        return self.family.head(self.params).dtype

    @property
    def weights(self) -> Any:
        """The params, as the layers take them. On a mesh, kernels must know how each matrix is divided."""
        if not (mesh := self.kernels.mesh) or offloaded_in(self.params):
            return self.params

        specs: Any = parameters(self.family.specs(self.config))

        def marked(path: str, matrix: Dense) -> Dense:
            split = split_of(mesh, matrix, specs[path.removesuffix(".base")].values.split)
            return (
                dataclasses.replace(matrix, split=split) if parts_stand_alone(mesh, matrix, split) else matrix
            )

        return map_named_matrices(marked, self.params)

    def init_state(self, fingerprint: Int[Array, "b 2"], capacity: int = 0) -> State:
        """An empty row for each row of `fingerprint`, with room in any cache for `capacity` tokens."""
        batch = len(fingerprint)
        state = State(
            memory=self.family.init_memory(self.config, self.params, batch),
            hidden=jnp.zeros((batch, self.config.width), jnp.float32),
            length=jnp.zeros(batch, jnp.int32),
            fingerprint=self.stamped(fingerprint),
            history=jnp.zeros((batch, 2), jnp.uint32),
        )
        return self._divided(self.with_room(state, capacity))

    def stamped(self, fingerprint: Int[Array, "b 2"]) -> Int[Array, "b 2"]:
        """A checkpoint's fingerprint, with any steering in its second word."""
        words = jnp.asarray(fingerprint)
        return (
            words.at[:, 1].set(words[:, 1] ^ self.steering.stamp())
            if jax.tree.leaves(self.steering)
            else words
        )

    def with_room(self, state: State, capacity: int) -> State:
        """`state`, with any cache resized and in this network's dtype."""
        return state.resized(capacity, self.kernels.cache_dtype or self.dtype.name)

    def state_bytes(self, capacity: int) -> int:
        """The size of one row's memory. The params may be mere shapes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_memory.eval_shape(self, capacity)))

    def advance(
        self,
        tokens: Int[Array, "b t"],
        state: State,
        mask: Bool[Array, "b t"] | None = None,
        segment_ids: Int[Array, "b t"] | None = None,
    ) -> tuple[Float[Array, "b t d"], State]:
        """Read `tokens`; return their final hidden vectors and the state after them."""
        hidden, timeline, state, _ = self.run(self.family.hidden, tokens, state, mask, segment_ids)
        return hidden, state.replace(hidden=timeline.shift(hidden, state.hidden)[1])

    def run(
        self,
        layers: Callable[..., Any],
        tokens: Array,
        state: State,
        mask: Array | None,
        segment_ids: Array | None,
        record: Record | None = None,
    ) -> tuple[Any, Timeline, State, Record | None]:
        """Apply `layers`, a function like `Family.hidden` whose outputs end in the axes `[b, t, n]`.

        A row that would overflow its cache reads nothing, and its outputs are NaN.
        """
        count = jnp.full_like(state.length, tokens.shape[1]) if mask is None else mask.sum(1, dtype=jnp.int32)
        fits = (
            None
            if state.capacity is None or self.kernels.prefill.training
            else (state.length + count <= state.capacity)[:, None]
        )
        if fits is not None:
            mask, count = (
                jnp.broadcast_to(fits if mask is None else fits & mask, tokens.shape),
                count * fits[:, 0],
            )
        timeline = Timeline.of(state.length, mask, segment_ids)
        tokens = tokens if mask is None else jnp.where(mask, tokens, 0)
        if mesh := self.kernels.mesh:
            tokens = jax.lax.with_sharding_constraint(tokens, divided(mesh, tokens.shape, {0: DATA}))
        hooks = Hooks(self.steering, record)
        out, memory, hooks = layers(
            self.config, self.weights, tokens, state.memory, timeline, self.kernels, hooks
        )
        if fits is not None:
            out = jax.tree.map(lambda x: jnp.where(fits[..., None], x, jnp.nan), out)
        return (
            out,
            timeline,
            self._divided(state.replace(memory=memory, length=state.length + count)),
            hooks.record,
        )

    def head(self, hidden: Float[Array, "*rows d"]) -> Float[Array, "*rows vocab"]:
        forms = self.kernels.for_length(hidden.size // hidden.shape[-1])
        return linear(forms.bind(self.family.head(self.weights)), hidden)

    def _divided(self, state: State) -> State:
        mesh = self.kernels.mesh
        return jax.lax.with_sharding_constraint(state, state.shardings(mesh)) if mesh else state


_memory = jax.jit(
    lambda network, capacity: network.init_state(as_words(0), capacity).memory, static_argnums=1
)
