"""One GLM layer, of any kind: a mixer and then a feed-forward layer, each at its site."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import Home
from zoo.layers.attention import attention
from zoo.layers.cache import Places
from zoo.layers.delta import delta_attention
from zoo.layers.experts import mix_experts
from zoo.layers.indexer import Selection, index_keys, pooled, select
from zoo.layers.kernels import Forms
from zoo.layers.latent import latent_attention, query_latent
from zoo.layers.norms import rms_norm
from zoo.layers.pattern import run_pattern
from zoo.layers.steering import Ablation, Hooks
from zoo.layers.streams import shares
from zoo.layers.swiglu import swiglu
from zoo.layers.timeline import Timeline
from zoo.models.glm.config import GLMConfig, Kind
from zoo.models.glm.memory import Journal, Memory
from zoo.models.glm.params import Layers, Site, layers_with

Activations = Float[Array, "b t d"]


class Flow(NamedTuple):
    """What passes from layer to layer."""

    x: Float[Array, "b t *s d"]
    memory: Memory
    hooks: Hooks
    journal: Journal | None
    selected: Int[Array, "b t n"] | None = None


class Blocks:
    """Some layers, for one call's tokens. It exists only inside a traced call.

    `before` has the kinds of the layers whose stores come before theirs.
    """

    def __init__(
        self,
        config: GLMConfig,
        params: Layers,
        kinds: Sequence[Kind],
        before: Sequence[Kind],
        timeline: Timeline,
        places: Places,
        forms: Forms,
    ) -> None:
        self.config, self.params, self.kinds, self.before = config, params, kinds, before
        self.timeline, self.places, self.forms = timeline, places, forms
        self.rotation = config.rope.rotation(places.position, config.rope_size)

    def run(self, flow: Flow) -> Flow:
        if (index := self.config.index) and index.selects(flow.memory.cache.entries):
            flow = flow._replace(
                selected=jnp.zeros((*flow.x.shape[:2], index.tokens // index.span), jnp.int32)
            )
        if not self.forms.training:
            return run_pattern(self._layer, self.kinds, flow)
        empty = jax.tree.map(lambda x: x[:1], flow.memory)

        def apart(kind: Kind, layer: Array, flow: Flow) -> Flow:
            """Each layer has one empty store, and passes none on."""
            run = self.forms.rematerialised(lambda *xs: self._layer(kind, *xs)._replace(memory=None))  # type: ignore[arg-type]
            return run(layer, flow._replace(memory=empty))

        return run_pattern(apart, self.kinds, flow._replace(memory=None))._replace(memory=flow.memory)  # type: ignore[arg-type]

    def _layer(self, kind: Kind, layer: Array, flow: Flow) -> Flow:
        mixer = {"attention": self._attention, "delta": self._delta}.get(kind.mixer, self._latent)
        flow = self._at_site(self.params.mixer_site, mixer, kind, layer, flow)
        flow = self._at_site(
            self.params.ffn_site, self._feed_forward, kind, layer, flow, flow.hooks.steering.after(layer)
        )
        x, hooks = flow.hooks.after(layer, flow.x, is_ablated=True)
        return flow._replace(x=x, hooks=hooks)

    def _at_site(
        self,
        sites: Site,
        sublayer: Callable[..., tuple[Array, Flow]],
        kind: Kind,
        layer: Array,
        flow: Flow,
        after: Ablation | None = None,
    ) -> Flow:
        site, x, c = Home(sites, layer).read(), flow.x, self.config
        mixing = site.connections and c.streams and shares(site.connections, x, c.streams, c.norm_eps)
        y, flow = sublayer(
            kind, layer, rms_norm(site.norm, mixing.read(x) if mixing else x, c.norm_eps), flow
        )
        y = rms_norm(site.output_norm, y, c.norm_eps) if site.output_norm else y
        if mixing:
            return flow._replace(x=mixing.written(x, y, self.forms, flow.hooks.steering.outputs, after))
        x += flow.hooks.entering(y)
        return flow._replace(x=after.apply(x) if after else x)

    def _attention(self, kind: Kind, layer: Array, x: Activations, flow: Flow) -> tuple[Activations, Flow]:
        (p, store), cache, eps = self._part("attention", layer), flow.memory.cache, self.config.norm_eps
        y, cache = attention(p, x, cache, store, self.places, self.rotation, self.forms, eps)
        return y, flow._replace(memory=flow.memory._replace(cache=cache))

    def _delta(self, kind: Kind, layer: Array, x: Activations, flow: Flow) -> tuple[Activations, Flow]:
        (p, store), c, memory = self._part("delta", layer), self.config, flow.memory
        assert c.delta and memory.delta
        y, delta, inputs = delta_attention(
            p, x, memory.delta, store, self.timeline, c.delta, self.forms, c.norm_eps
        )
        if flow.journal is None:
            return y, flow._replace(memory=memory._replace(delta=delta))
        noted = Home(flow.journal.delta, store).written(inputs).stack
        return y, flow._replace(journal=flow.journal._replace(delta=noted))

    def _latent(self, kind: Kind, layer: Array, x: Activations, flow: Flow) -> tuple[Activations, Flow]:
        (p, store), c = self._part("latent", layer), self.config
        assert c.latent
        low_query = query_latent(p, x, c.latent)
        if kind.mixer == "indexed":
            flow = self._index(layer, x, low_query, flow)
        selection = Selection(flow.selected, c.index.span) if c.index and flow.selected is not None else None
        y, cache = latent_attention(
            p,
            x,
            low_query,
            selection,
            flow.memory.cache,
            store,
            self.places,
            self.rotation,
            self.forms,
            c.latent,
        )
        return y, flow._replace(memory=flow.memory._replace(cache=cache))

    def _index(self, layer: Array, x: Activations, low_query: Array, flow: Flow) -> Flow:
        (p, store), sizes, old = self._part("indexer", layer), self.config.index, flow.memory.indexer
        assert sizes and old
        keys = index_keys(p, x, self.rotation)
        index = pooled(p, keys, old, store, self.places, self.timeline)
        if flow.journal is not None:
            noted = Home(flow.journal.index_keys, store).written(keys).stack
            index, flow = (
                index._replace(recent=old.recent),
                flow._replace(journal=flow.journal._replace(index_keys=noted)),
            )
        if flow.selected is not None:
            flow = flow._replace(
                selected=select(p, x, low_query, index.pools, store, self.places, self.rotation, sizes)
            )
        return flow._replace(memory=flow.memory._replace(indexer=index))

    def _feed_forward(self, kind: Kind, layer: Array, x: Activations, flow: Flow) -> tuple[Activations, Flow]:
        c, experts = self.config, self.params.experts
        if not kind.routed:
            return swiglu(self._part("dense", layer)[0], x, c.swiglu_limit), flow
        assert c.experts and experts
        place, real = self._place("experts", layer), self.places.entry >= 0
        return mix_experts(experts, place, x, real, c.experts, c.swiglu_limit, self.forms), flow

    def _part(self, name: str, layer: Array) -> tuple[Any, Array]:
        """A layer's parameters of one kind, and the store that they use."""
        place = self._place(name, layer)
        store = 0 * place if self.forms.training else place + len(layers_with(name, self.before))
        return self.forms.layer(getattr(self.params, name), place), store

    def _place(self, name: str, layer: Array) -> Array:
        places = np.searchsorted(layers_with(name, self.kinds), range(len(self.kinds)))
        return jnp.asarray(places, jnp.int32)[layer]
