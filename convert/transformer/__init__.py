"""Qwen3, Llama and ALoDLM checkpoints, in the layout of `transformers`."""

from collections.abc import Mapping
from functools import partial

from zoo.convert.containers import Tensor
from zoo.convert.plan import Plan, refuse_leftovers, take
from zoo.convert.transformer import names
from zoo.errors import ZooError
from zoo.models import family_of
from zoo.models.transformer import TransformerConfig
from zoo.pytree import by_path


def plan(config: TransformerConfig, stored: Mapping[str, Tensor], gate: Mapping[str, Tensor]) -> Plan:
    # Old files hold RoPE's frequencies, and some tied ones a second copy of the embedding.
    unused = (".rotary_emb.inv_freq", *["lm_head.weight"] * config.tied)
    tensors, gate = {name: x for name, x in stored.items() if not name.endswith(unused)}, dict(gate)
    specs, parts = family_of(config).specs(config), {}
    for path, spec in by_path(specs).items():
        read = partial(_from_gate, gate) if path.startswith("gate.") else partial(take, tensors)
        parts[path] = [read(*source) for source in names.sources(config, path, spec.shape)]
    refuse_leftovers(tensors | gate, config)
    rope = (config.rope_base, config.rope_factor, *(config.rope_band or ()))
    return Plan(config, specs, parts, constants=(*rope, *names.first_layers(config).values()))


def _from_gate(gate: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    try:
        return take(gate, name, shape, exact=False)
    except ZooError as error:
        raise ZooError(f"exit_gate.pt does not fit the hidden size and max_depth. {error}") from error
