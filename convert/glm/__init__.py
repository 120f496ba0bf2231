"""GLM checkpoints, in the layouts of their releases."""

import dataclasses
from collections.abc import Mapping

from zoo.convert.containers import Tensor
from zoo.convert.glm.config import MODEL_TYPES, fp8_block, read_config
from zoo.convert.glm.names import SCALE, Stored, prefixes, stored
from zoo.convert.plan import Plan, refuse_leftovers, take
from zoo.errors import ZooError
from zoo.models import family_of
from zoo.models.glm import GLMConfig
from zoo.pytree import by_path
from zoo.weights import FP8, block_scaled, scale_grid

__all__ = ["MODEL_TYPES", "fp8_block", "plan", "read_config"]


def plan(config: GLMConfig, tensors: Mapping[str, Tensor], block: tuple[int, int] | None) -> Plan:
    draft = prefixes(config)["draft"]
    config = dataclasses.replace(config, drafts=any(name.startswith(draft) for name in tensors))
    # Text needs no vision tower, and the rest are copies of the embedding or the head.
    unused = (
        "model.visual.",
        f"{draft}embed_tokens.",
        f"{draft}shared_head.head.",
        *["lm_head."] * config.tied,
    )
    left = {name: x for name, x in tensors.items() if not name.startswith(unused)}
    specs, parts = family_of(config).specs(config), {}
    for path, spec in by_path(specs).items():
        wanted = list(stored(config, path, spec.shape))
        is_fp8 = spec.is_matrix and block is not None and _is_scaled(wanted, tensors)
        if is_fp8 and (path == "embedding.values" or wanted[0].half is not None):
            raise ZooError(f"FP8 is not implemented for {wanted[0].name}.")
        parts[path] = [_part(left, x, is_fp8) for x in wanted]
        if is_fp8 and block:
            grid = scale_grid(spec.shape, block)
            parts[path.replace(".values", ".scales")] = [take(left, x.name + SCALE, grid) for x in wanted]
    refuse_leftovers(left, config)
    return Plan(
        config, block_scaled(specs, parts, block) if block else specs, parts, constants=(config.rope_base,)
    )


def _is_scaled(stack: list[Stored], tensors: Mapping[str, Tensor]) -> bool:
    names = {x.name + SCALE in tensors: x.name for x in stack}
    if len(names) > 1:
        raise ZooError(
            f"{names[True]} has FP8 scales and {names[False]} has none. "
            "Quantising only some of the layers or experts is not implemented."
        )
    return True in names


def _part(left: dict[str, Tensor], wanted: Stored, is_fp8: bool) -> Tensor:
    tensor = take(left, wanted.name, wanted.shape, dtype=FP8 if is_fp8 else None)
    if wanted.half == 0:
        left[wanted.name] = tensor  # The other half is yet to come.
    if wanted.half is not None:
        rows, columns = wanted.shape[0] // 2, wanted.shape[1]
        return tensor._replace(
            shape=(rows, columns), offset=tensor.offset + wanted.half * rows * tensor.strides[0]
        )
    if len(wanted.shape) == 3:  # A convolution's `[channels, 1, taps]`.
        return tensor._replace(shape=tensor.shape[::-2], strides=tensor.strides[::-2])
    return tensor
