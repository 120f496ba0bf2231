"""Making a `Model`, from a checkpoint or from random weights, and reading its states."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from zoo.convert import defaults, text
from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.customs import customs_of
from zoo.convert.overrides import Overrides
from zoo.convert.plan import Plan
from zoo.convert.rwkv.lora import Lora
from zoo.convert.sources import Source
from zoo.convert.states import read_state
from zoo.convert.weights import about, plan_weights
from zoo.decoding.settings import NUMBERS, checked
from zoo.errors import ZooError
from zoo.layers.kernels import Kernels
from zoo.model import Model
from zoo.models import Config, State, family_of, preset
from zoo.models.state import fingerprint_of
from zoo.placement.request import Request
from zoo.placement.spreading import beside
from zoo.text.tokenizer import Tokenizer
from zoo.weights import parse_dtype
from zoo.weights.inventing import invented
from zoo.weights.supply import tracked

Mesh = jax.sharding.Mesh | int | dict[str, int]


def load(
    source: Source,
    *,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    group_size: int | None = None,
    tokenizer: Source | Tokenizer | None = None,
    config: Mapping[str, Any] | Source | None = None,
    revision: str | None = None,
    kernels: str = "auto",
    device: str | jax.Device | None = None,
    mesh: Mesh | None = None,
    max_device_memory: int | str | None = None,
    strategy: str | None = None,
) -> Model:
    """Load a checkpoint. No code in it is run.

    >>> model = zoo.load("BlinkDL/rwkv-7-world/RWKV-x070-World-0.1B-v2.8-20241210-ctx4096.pth")

    Args:
        source: A file, a folder, `owner/repo`, `owner/repo/file`, an http(s) URL, or `"demo"`.
        dtype: Of the matrices: `"float32"`, `"bfloat16"`, `"float16"`, or `"auto"` for as stored.
        quantize: `"int8"` or `"int4"`, to round the large matrices as they are read.
        group_size: The weights that share a scale. By default it is 32 in int4, and a row in int8.
        tokenizer: `"world"`, `"neox"`, `"bytes"`, a path or a Hub id. By default it is the
            checkpoint's own, or the one that its vocabulary size implies, or none.
        config: A mapping, or a JSON or YAML file, that overrides `chat_format`, `max_model_len`, the
            sampling defaults or the keys of `alodlm_config.json`.
        revision: A branch, tag or commit on the Hub.
        kernels: `"auto"`, `"xla"` for plain JAX, or a backend that must run: `"pallas"`, `"triton"`,
            `"cudnn"`, `"numba"`.
        device: `"cpu"`, `"cuda:1"` or a `jax.Device`; by default JAX's.
        mesh: A count of devices to divide the matrices over; or a `jax.sharding.Mesh`, or a mapping to
            sizes, with axes named `"model"`, `"expert"` and `"data"`.
        max_device_memory: Bytes, or a size such as `"4GiB"`. Layers beyond it stream from the host.
        strategy: An RWKV strategy string, in place of `dtype`, `quantize` and the three above.
    """
    request = Request.of(dtype, quantize, group_size, kernels, device, mesh, max_device_memory, strategy)
    model, plan = opened(source, tokenizer, config, revision, request)
    with tracked(plan.supply(), "Reading weights") as supply:
        params, table = request.fulfil(plan.config, supply, plan.stored_dtype())
    model = model.replace(params=params, kernels=table)
    return model.replace(steering=beside(model, model.steering))


def opened(
    source: Source,
    tokenizer: Any = None,
    config: Any = None,
    revision: str | None = None,
    request: Request | None = None,
    lora: Lora | None = None,
) -> tuple[Model, Plan]:
    """A model with no params yet, and the plan for them. The small files are checked before any download."""
    overrides = Overrides.of(config)
    sampling = _checked(overrides.sampling)
    named = None if tokenizer is None else text.named_tokenizer(tokenizer)
    checkpoint = find_checkpoint(source, revision)
    if request and checkpoint.is_remote_and_sharded:  # It may be far too large, which its headers show.
        plan = plan_weights(checkpoint, overrides, values=False)
        request.plan(plan.config, plan.supply(), plan.stored_dtype())

    plan = plan_weights(checkpoint, overrides, lora=lora)
    family, found = family_of(plan.config), named or text.find_tokenizer(checkpoint, plan.config)
    if named:
        text.check_fit(named, plan.config.vocab_size)
    with about(checkpoint.place.label(defaults.FILE)):
        asked = _checked(defaults.read_defaults(checkpoint, plan.config, found) | sampling)
    model = Model(
        config=plan.config,
        tokenizer=found,
        chat_format=text.chat_format(checkpoint, overrides.chat_format, plan.config, found),
        defaults=dataclasses.replace(family.defaults, **asked),
        kernels=Kernels(),
        fingerprint=plan.fingerprint(),
        params=None,
        steering=plan.read_steering(),
    )
    return model, plan


def random(
    config_or_name: Config | str,
    seed: int = 0,
    *,
    dtype: DTypeLike = "float32",
    tokenizer: Source | Tokenizer | None = None,
    **placement: Any,
) -> Model:
    """A model with random, well-scaled weights, in a released shape such as `"rwkv7-0.4b"` or any other.

    It takes `load`'s arguments for precision, kernels and devices. It uses no network, so the only
    tokenizer that it has by default is World, where that fits.
    """
    config = preset(config_or_name) if isinstance(config_or_name, str) else config_or_name
    family, seed = family_of(config), checked("seed", seed)
    request = Request.of("auto" if placement.get("strategy") and dtype == "float32" else dtype, **placement)
    fits_world = customs_of(config).has_built_in_text and config.vocab_size == 65536
    tokenizer = tokenizer or ("world" if fits_world else None)
    found = None if tokenizer is None else text.named_tokenizer(tokenizer)
    if found:
        text.check_fit(found, config.vocab_size)
    params, table = request.fulfil(config, invented(family.specs(config), seed), parse_dtype("bfloat16"))
    return Model(
        config=config,
        tokenizer=found,
        chat_format=text.default_chat(config, found),
        defaults=family.defaults,
        kernels=table,
        fingerprint=fingerprint_of(config, int(seed)),
        params=params,
    )


def load_state(path: Source, model: Model) -> State:
    """Read a state of `model`: one that `save_state` wrote, or an RWKV state-tuning file."""
    if not isinstance(model, Model):
        raise ZooError(f"load_state takes a path and then a zoo.Model, not a {type(model).__name__}.")
    return beside(model, read_state(path, model.config, model.init_state(1, 1)))


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: checked(name, value) if name in NUMBERS else value for name, value in settings.items()}
