"""Converting a checkpoint: editing and rounding it as it is read, writing it, and checking that."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.convert import output
from zoo.convert.adapters import Adapter, trained_fingerprint
from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.rwkv.lora import Lora
from zoo.convert.sources import Source
from zoo.errors import ZooError
from zoo.exporting.formats import FORMATS
from zoo.exporting.stablehlo import run_programs
from zoo.loading import load, opened
from zoo.model import Model
from zoo.models.family import require_weights
from zoo.models.folding import folded_supply
from zoo.placement.request import Request
from zoo.weights.quantising import KINDS, Quantisation, packing_of, precision_of, quantised
from zoo.weights.supply import Supply, tracked


class Agreement(NamedTuple):
    """Of the output's logits with the source's, on random tokens."""

    largest_difference: float
    mean_kl: float
    same_best: float
    """The share of places."""


class Summary(NamedTuple):
    name: str
    precision: str
    size: int
    skipped: Sequence[str]
    """The source's tensors that are no part of the model."""
    agreement: Agreement | None


def convert(
    source: Source,
    out: Source,
    *,
    format: str = "safetensors",
    dtype: Any = "auto",
    quantize: str | None = None,
    group_size: int | None = None,
    lora: Lora | None = None,
    adapter: Source | None = None,
    edit: Callable[[Model], Model] = lambda model: model,
    fold: bool = False,
    verify: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Summary:
    """`edit` may steer the model, whose params it cannot see. `reading` has the arguments of `opened`."""
    writer, how, request = (
        FORMATS[format],
        Quantisation.of(quantize, group_size),
        Request.of(dtype, kernels="xla", device="cpu"),
    )
    target = output.vacant(out, overwrite=overwrite, is_file=writer.is_file)
    model, plan = opened(source, lora=lora, **reading)
    read = (*(x for parts in plan.parts.values() for x in parts), *(lora.tensors.values() if lora else ()))
    output.spare(target, [source, *(x.path for x in read if x and x.path)])
    model, matrices = edit(model), request.dtype_for(plan.config, plan.stored_dtype())
    require_weights(plan.config)
    if format == "onnx":
        if target.suffix != ".onnx":
            raise ZooError(f"The name of an ONNX file must end in .onnx, and {target.name} does not.")
        output.vacant(f"{target}.data", overwrite=overwrite, is_file=True)
        matrices = np.dtype(np.float32) if request.dtype is None and matrices.name == "bfloat16" else matrices

    whole = plan.supply()
    if adapter is not None:
        output.spare(target, [adapter])
        found = Adapter.read(adapter, model.config, model.fingerprint)
        whole, model = (
            found.merged_into(whole),
            model.replace(fingerprint=trained_fingerprint(found.base, found.arrays)),
        )
    written, supply = model, whole
    if writer.is_original and (how or packing_of(supply.specs) in KINDS):
        raise ZooError(
            f"The format {format} cannot hold int8 or int4. Convert the original, without --quantize."
        )
    if fold or (writer.is_original and (model.steering.outputs or model.steering.layers)):
        if how:
            raise ZooError(f"Folding would not be exact in {how.kind}: rounding brings some of it back.")
        config, supply = folded_supply(model.config, supply, matrices, model.steering)
        written = model.as_folded(config, None)
    if writer.is_original and written.steering.added is not None:
        raise ZooError(f"The format {format} cannot hold steering vectors, which fold into no matrix.")

    agreement, supply = None, quantised(supply, how)
    with output.writing(target, is_file=writer.is_file) as scratch:
        with tracked(supply, "Converting") as shown:
            writer.write(scratch, written, shown, matrices)
        size = sum(
            file.stat().st_size
            for file in (scratch.parent if writer.is_file else scratch).rglob("*")
            if file.is_file()
        )
        if verify:
            agreement = _verified(model, whole, request, matrices, scratch, format, exact=not how)
    return Summary(plan.config.name, precision_of(supply.specs, matrices), size, plan.skipped, agreement)


def _verified(
    model: Model, supply: Supply, request: Request, dtype: np.dtype, out: Path, format: str, *, exact: bool
) -> Agreement:
    """One model is in memory at a time."""
    tokens = np.random.default_rng(0).integers(
        model.config.vocab_size, size=min(33, model.config.context or 33), dtype=np.int32
    )
    params, kernels = request.fulfil(model.config, supply, dtype)
    wanted = np.float64(model.replace(params=params, kernels=kernels).forward(tokens[None])[0][0])
    del params
    if format == "stablehlo":
        got = np.float64(
            run_programs(out, {name: x.view() for name, x in find_checkpoint(out).tensors().items()}, tokens)
        )
    else:
        got = np.float64(load(out, dtype=dtype, kernels="xla", device="cpu").forward(tokens[None])[0][0])
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (wanted, got))
    found = Agreement(
        np.abs(got - wanted).max(),
        (np.exp(p) * (p - q)).sum(-1).mean(),
        np.mean(p.argmax(-1) == q.argmax(-1)),
    )
    if not found.mean_kl < (1e-2 if exact else np.inf):
        raise ZooError(
            f"The output differs from the source, by a KL of {found.mean_kl:.3g}. Nothing was written."
        )
    return found
