"""ALoDLM's training objective: denoising, the gate's policy gradient, and next-token prediction.

A pack of t tokens becomes 2t rows: the clean tokens, and then a noisy copy in which each block has its
masked tokens last. Axis k runs over the passes, which count from 0.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo.layers.cache import Places
from zoo.layers.cross_entropy import cross_entropy
from zoo.layers.kernels import Forms
from zoo.layers.packs import Batch
from zoo.layers.steering import Hooks
from zoo.models.alodlm.config import ALoDLMConfig
from zoo.models.alodlm.trunk import Params, Passes, init_memory


class Noise(NamedTuple):
    """The random draws for each token, in the order of the text."""

    masked: Bool[Array, "b t"]
    level: Float[Array, "b t"]
    """The share of its block's labelled tokens that was to be masked."""
    exits: Float[Array, "k b t"]
    """A masked row exits after the first pass whose hazard is above this."""

    @classmethod
    def drawn(cls, config: ALoDLMConfig, batch: Batch, key: PRNGKeyArray) -> Self:
        draws = jax.random.uniform(key, (2 + config.max_depth, *batch.tokens.shape))
        block, labelled, index = _block_starts(config, batch), batch.labelled, jnp.arange(draws.shape[-1])
        level = jnp.maximum(_taken(draws[0], block), 1e-8)
        order = jnp.lexsort((draws[1], ~labelled, block))  # Each block keeps its place.
        rank = _taken(index - block, jnp.argsort(order))
        return cls(
            rank < jnp.round(level * _taken(_sums(labelled.astype(jnp.int32), block), block)),
            level,
            draws[2:],
        )


def objective(
    config: ALoDLMConfig, params: Params, batch: Batch, noise: Noise, forms: Forms, hooks: Hooks
) -> tuple[Array, dict[str, Array]]:
    """The loss, and its terms and statistics. Each is a mean over the packs that have a label."""
    block = _block_starts(config, batch)
    order = jnp.lexsort((noise.masked, block))
    truth, (masked, level, exits) = _taken(batch.tokens, order), (_taken(x, order) for x in noise)
    net = Passes(config, params, _places(batch, block, order), forms)
    finals, logits, depth = _rollout(net, batch.tokens, truth, masked, exits, hooks)

    passes = jnp.arange(config.max_depth)[:, None, None]
    staying = jax.nn.log_sigmoid(-logits)
    log_survival = staying.cumsum(0) - staying
    log_exit = log_survival + jnp.where(passes < config.max_depth - 1, jax.nn.log_sigmoid(logits), 0)
    credit = jnp.exp(jnp.where(passes < depth, log_exit, jnp.where(passes == depth, log_survival, -jnp.inf)))
    denoised = stop_gradient(credit) * _shares(masked / (level + 1e-8))
    targets, predicts = batch.next_tokens()

    wanted = jnp.broadcast_to(jnp.hstack([targets, truth])[:, None], finals.shape[:-1])
    clean, noisy = jnp.split(cross_entropy(params.head, finals, wanted, forms.mesh).swapaxes(0, 1), 2, -1)
    actor, statistics = _actor(config, log_exit, noisy, depth, masked, batch.starts)
    statistics |= {
        "denoising": (denoised * noisy).sum(),
        "actor": actor,
        "ar_loss": (_shares(predicts) * clean.mean(0)).sum(),
        "first_pass_halt_probability": (_shares(masked) * jax.nn.sigmoid(logits[0])).sum(),
    }
    packs = jnp.maximum(batch.labelled.any(1).sum(), 1)
    return (statistics["denoising"] + actor + statistics["ar_loss"]) / 2 / packs, {
        name: x / packs for name, x in statistics.items()
    }


def _places(batch: Batch, block: Array, order: Array) -> Places:
    """A row sees its own block so far, and the clean rows of its segment's earlier blocks."""
    length, starts = block.shape[1], jnp.tile(batch.starts, 2)
    index = jnp.broadcast_to(jnp.arange(length), block.shape)
    return Places(
        entry=jnp.hstack([index, length + index]),
        first=jnp.hstack([block, length + block]),
        position=jnp.hstack([index, order]) - starts,
        also=(starts, jnp.tile(block - 1, 2)),
    )


def _rollout(
    net: Passes, clean: Array, truth: Array, masked: Array, exits: Array, hooks: Hooks
) -> tuple[Float[Array, "b k 2*t d"], Float[Array, "k b t"], Int[Array, "b t"]]:
    """Every pass's final vectors, the noisy rows' gate logits, and the pass after which each exits."""
    config, length = net.config, clean.shape[1]
    rows = jnp.hstack([clean, jnp.where(masked, config.mask_token_id, truth)])
    x, cache, _ = net.prelude(
        rows, init_memory(config, net.params, len(rows)).resized(0, net.params.head.dtype), hooks
    )
    answers = net.embed(jnp.hstack([clean, truth]), hooks)

    def one_pass(
        carry: tuple[Array, Array], given: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        (x, depth), (now, draw) = carry, given
        flow = net.core((x, cache, hooks), now)
        final = net.coda(flow)[0]
        logits = net.gate_logits(stop_gradient(final[:, length:]), now)
        depth = jnp.where(masked & (draw < jax.nn.sigmoid(logits)), jnp.minimum(depth, now), depth)
        exited = jnp.hstack([jnp.zeros_like(masked), masked & (depth <= now)])
        return (jnp.where(exited[..., None], answers, net.looped(flow[0], hooks)), depth), (final, logits)

    start = x, jnp.full(masked.shape, config.max_depth - 1)
    (_, depth), (finals, logits) = lax.scan(one_pass, start, (jnp.arange(config.max_depth), exits))
    return finals.swapaxes(0, 1), logits, depth


def _actor(
    config: ALoDLMConfig, log_exit: Array, losses: Array, depth: Array, masked: Array, segment: Array
) -> tuple[Array, dict[str, Array]]:
    """Each segment's cost times the log-probability of its exits. Results are summed over packs."""

    def at_exit(x: Array) -> Array:
        return jnp.take_along_axis(jnp.broadcast_to(x, log_exit.shape), depth[None], 0)[0]

    share, counts = _shares(masked), 1.0 + jnp.arange(config.max_depth)[:, None, None]
    profile = jnp.maximum((share * jnp.exp(log_exit)).sum(-1, keepdims=True), 1e-12)
    taken, usual = at_exit(log_exit), at_exit(jnp.log(profile))
    prior = at_exit(jax.nn.log_softmax(-config.depth_prior_c * counts, 0))
    prediction = at_exit(losses) - losses[0]
    regularization = config.kl_beta_mi * (taken - usual) + config.kl_beta_marg * (usual - prior)
    costs = _taken(_sums(jnp.where(masked, prediction + regularization, 0), segment), segment)
    return (share * stop_gradient(costs) * taken).sum(), {
        "sampled_mean_depth": (share * (depth + 1)).sum(),
        "prediction_cost": (share * prediction).sum(),
        "regularization_cost": (share * regularization).sum(),
        "profile_mean_depth": (counts * profile).sum(),
    }


def _block_starts(config: ALoDLMConfig, batch: Batch) -> Int[Array, "b t"]:
    index = jnp.arange(batch.tokens.shape[1])
    return index - (index - batch.starts) % config.block_size


def _taken(x: Array, index: Int[Array, "b t"]) -> Array:
    return jnp.take_along_axis(x, jnp.broadcast_to(index, x.shape), -1)


def _sums(x: Array, group: Int[Array, "b t"]) -> Array:
    return jnp.zeros_like(x).at[jnp.arange(len(x))[:, None], group].add(x)


def _shares(x: Array) -> Float[Array, "b t"]:
    total = x.sum(-1, keepdims=True)
    return x / jnp.where(total > 0, total, 1)
