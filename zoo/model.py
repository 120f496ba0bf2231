"""`Model`: weights, tokenizer and defaults, with the methods that users call."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from zoo.convert import edits, native, output, saving
from zoo.convert.adapters import Adapter, merged, trained_fingerprint
from zoo.convert.sources import Source
from zoo.decoding import reading, scoring
from zoo.decoding.activations import Recorder
from zoo.decoding.chat import plan_chat
from zoo.decoding.forward import forward, logits
from zoo.decoding.generation import plan
from zoo.decoding.result import Piece
from zoo.errors import ZooError
from zoo.layers.kernels import Kernels
from zoo.layers.steering import Steering
from zoo.models import Config, Defaults, Network, State
from zoo.models.family import require_weights
from zoo.models.folding import folded
from zoo.models.state import as_words, fingerprint_of
from zoo.placement.spreading import beside
from zoo.pytree import pytree, static
from zoo.text.chat import ChatFormat, Switches
from zoo.text.tokenizer import Tokenizer
from zoo.weights.adapted import adapted_in, map_adaptable


@pytree
class Model:
    """An immutable pytree of `params` and `steering`. Get one from `zoo.load` or `zoo.random`.

    `init_state`, `forward`, `hidden`, `activations`, `ablate` and `steer` are pure, and work under
    `jit`, `grad` and `vmap`. The other methods run on the host. They take a string or a list of ids,
    or a list of those, for which they give a list of results.
    """

    params: Any
    config: Config = static()
    tokenizer: Tokenizer | None = static()
    chat_format: ChatFormat | None = static()
    defaults: Defaults = static()
    kernels: Kernels = static()
    fingerprint: int = static()
    """Of the checkpoint, to recognise its states. `replace(params=...)` keeps it."""
    steering: Steering = dataclasses.field(default_factory=Steering)
    base_fingerprint: int | None = static(default=None)
    """Under an adapter, that of the checkpoint without it."""

    @property
    def network(self) -> Network:
        return Network(self.params, self.config, self.kernels, self.steering)

    @property
    def dtype(self) -> np.dtype:
        """Of the matrices."""
        return self.network.dtype

    def replace(self, **changes: Any) -> Self:
        for name in ("tokenizer", "chat_format"):
            if isinstance(changes.get(name), str):
                raise ZooError(f"replace takes no name for {name}. Give the name to zoo.load.")
        return dataclasses.replace(self, **changes)

    def init_state(self, batch: int = 1, max_length: int | None = None) -> State:
        """The state before any token. A cache gets room for `max_length` tokens; RWKV needs none."""
        if not isinstance(batch, int | np.integer) or batch < 1:
            raise ZooError(f"batch must be a positive whole number, not {batch!r}.")
        if self.config.context is not None and not (
            isinstance(max_length, int | np.integer) and max_length > 0
        ):
            raise ZooError(
                f"{self.config.name} has a cache, so max_length must be 1 or more, not {max_length!r}."
            )
        return self.network.init_state(as_words(self.fingerprint).repeat(batch, 0), max_length or 0)

    def forward(
        self,
        tokens: ArrayLike | list[list[int]],
        state: State | None = None,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> tuple[Float[Array, "b t vocab"], State]:
        """The float32 logits after each of `tokens`, `[batch, time]`, and the state after them all.

        `mask` is true at real tokens; padding may lie anywhere, and leaves the state untouched.
        Where `segment_ids` changes, the row starts again from the empty state.
        """
        return forward(self, tokens, state, mask, segment_ids, logits)

    def hidden(
        self,
        tokens: ArrayLike | list[list[int]],
        state: State | None = None,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> tuple[Float[Array, "b t d"], State]:
        """`forward` without the head: the final hidden vectors."""
        return forward(self, tokens, state, mask, segment_ids, Network.advance)

    def activations(
        self,
        tokens: ArrayLike | list[list[int]],
        state: State | None = None,
        *,
        mask: ArrayLike | None = None,
        layers: int | Sequence[int] | None = None,
        last: bool = False,
    ) -> Float[Array, "layers b t streams d"]:
        """The float32 residual streams after each of `layers`, and after any steering there.

        With `last`, only each row's last real token is kept, and `t` is 1.
        """
        compute = Recorder(tuple(edits.layer_numbers(layers, self.config)), bool(last))
        found: Array = forward(self, tokens, state, mask, None, compute)[0]
        return found

    def ablate(
        self, directions: Any, *, per_layer: bool = False, scale: Any = None, orthonormalize: bool = False
    ) -> Self:
        """This model with `scale` times its components along `directions` removed. `None` restores them.

        Args:
            directions: A file, or orthonormal `[d]` or `[k, d]`. Per layer, the layers are a first axis.
            per_layer: Edit the streams after each layer, and not each vector that enters them.
            scale: By default 1, or what a GGUF file asks for.
            orthonormalize: Make the directions orthonormal, in place of refusing them.
        """
        steering = self.steering.replace(outputs=None, layers=None)
        if directions is not None:
            ablation = edits.ablation(self.config, directions, per_layer, scale, orthonormalize)
            steering = steering.replace(**{"layers" if per_layer else "outputs": ablation})
        return self.replace(steering=steering)

    def steer(self, vectors: Any, *, layers: int | Sequence[int] | None = None, scale: Any = None) -> Self:
        """This model with `scale` times `vectors` added after each of `layers`, by default all.

        `vectors` is `[d]`, `[layers, d]` or a file. `None` removes them.
        """
        added = None if vectors is None else edits.addition(self.config, vectors, layers, scale)
        return self.replace(steering=self.steering.replace(added=added))

    def fold(self) -> Self:
        """The same model with its ablation in the weights. It raises where that would not be exact."""
        return self.as_folded(*folded(self.network))

    def as_folded(self, config: Config, params: Any) -> Self:
        """With these in place of its ablation."""
        fingerprint = fingerprint_of(self.fingerprint, int(Steering(self.steering.outputs).stamp()))
        return self.replace(
            config=config,
            params=params,
            steering=self.steering.replace(outputs=None),
            fingerprint=fingerprint,
        )

    def adapt(self, adapter: Source | Adapter) -> Self:
        """This model with a LoRA adapter beside its matrices, from a file or a training run's folder."""
        require_weights(self.config)
        if adapted_in(self.params):
            raise ZooError("This model has an adapter already. Adapt its base, or merge() this one first.")
        if not isinstance(adapter, Adapter):
            adapter = Adapter.read(adapter, self.config, self.fingerprint)
        return self.replace(
            params=adapter._replace(arrays=beside(self, adapter.arrays)).on(self.params),
            fingerprint=trained_fingerprint(self.fingerprint, adapter.arrays),
            base_fingerprint=self.fingerprint,
        )

    def merge(self) -> Self:
        """The same model with any adapter added into its matrices, and so rounded to their dtype."""
        return self.replace(params=map_adaptable(merged, self.params), base_fingerprint=None)

    def save_adapter(self, path: Source) -> None:
        """Write the adapter alone, as one small file. It replaces no other kind of file."""
        Adapter.of(self.config, self.params, self.base_fingerprint or self.fingerprint).write(path)

    def generate(self, prompt: Any = "", **settings: Any) -> Any:
        """Continue `prompt`, used as it is, and give a `Result`. `docs/generating.md` has the settings.

        >>> model.generate("Q: Who wrote Emma?\\n\\nA:", max_new_tokens=64, stop="\\n\\n").text
        """
        return plan(self, prompt, settings).results()

    def stream(self, prompt: Any = "", **settings: Any) -> Iterator[Piece]:
        """`generate`, a `Piece` at a time. The last has the `result`. Leaving the loop stops the work."""
        return plan(self, prompt, settings).pieces()

    def chat(
        self,
        messages: Any,
        *,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        clear_thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stream: bool = False,
        **settings: Any,
    ) -> Any:
        """Reply to a conversation, or to each of a list of them, as `generate` or `stream` would.

        Always give the whole conversation. With the last reply's `state`, only what is new is read.

        >>> model.chat([{"role": "user", "content": "Who wrote Emma?"}], thinking=False).text
        """
        switches = Switches(thinking, reasoning_effort, clear_thinking, tools)
        call = plan_chat(self, self.chat_format, messages, switches, settings)
        return call.pieces() if stream else call.results()

    def prefill(self, prompt: Any, state: State | list[State] | None = None) -> State:
        """The state after `prompt`, with a row for each prompt of a batch."""
        return reading.prefill(self, prompt, state)

    def score(self, texts: Any, *, context: Any = None, state: State | None = None) -> Any:
        """A `Score` for each text. `context` is read but not scored, as is a first token without it."""
        return scoring.score(self, texts, context, state)

    def save(self, folder: Source) -> None:
        """Write a folder that `zoo.load` reads back bit for bit. It must be new or empty."""
        weights = native.supply_of(self.config, self.params)
        with output.writing(output.vacant(folder)) as scratch:
            saving.write_folder(scratch, self, *weights)

    def __repr__(self) -> str:
        c = self.config
        sizes = f"{c.layers} layers, width {c.width}, vocabulary {c.vocab_size}"
        edits = ", steered" * bool(jax.tree.leaves(self.steering)) + ", adapted" * bool(
            adapted_in(self.params)
        )
        return f"Model({c.name}, {sizes}, {self.tokenizer}{edits})"
