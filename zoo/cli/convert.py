"""Write any checkpoint that zoo reads in another format or precision, a few tensors at a time."""

import argparse
import math
import sys
from pathlib import Path

from zoo.cli import options, steering
from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.rwkv.lora import Lora
from zoo.errors import ZooError
from zoo.exporting.conversion import convert
from zoo.exporting.formats import FORMATS
from zoo.placement.memory import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder; for pth and onnx, a new file")
    parser.add_argument(
        "--format", choices=FORMATS, help="by default safetensors, or pth or onnx if OUT ends so"
    )
    options.add_checkpoint_flags(parser)
    parser.add_argument("--adapter", metavar="PATH", help="an adapter to merge, or the folder of its run")
    parser.add_argument("--lora", metavar="FILE", help="an RWKV LoRA to merge")
    parser.add_argument(
        "--lora-alpha", type=float, metavar="A", help="its alpha, which its file does not hold"
    )
    parser.add_argument("--verify", action="store_true", help="compare the output's logits with the source's")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is at OUT")
    steering.add_flags(parser)
    parser.add_argument("--fold", action="store_true", help="put the ablation in the weights")


def run(args: argparse.Namespace) -> None:
    steering.check_flags(args)
    names = (
        "dtype",
        "quantize",
        "group_size",
        "tokenizer",
        "config",
        "revision",
        "adapter",
        "fold",
        "verify",
        "overwrite",
    )
    summary = convert(
        args.source,
        args.out,
        format=args.format or _format_of(args.out),
        lora=_lora(args.lora, args.lora_alpha),
        edit=lambda model: steering.steered(model, args),
        **{name: getattr(args, name) for name in names},
    )
    lines = [f"Wrote {summary.name} in {summary.precision} to {args.out} ({size_text(summary.size)})."]
    if summary.skipped:
        lines += [f"Left out {len(summary.skipped)} tensors that the model does not use:", *summary.skipped]
    if found := summary.agreement:
        lines += [
            f"Against the source, on random tokens: logits within {found.largest_difference:.2g}, "
            f"mean KL {abs(found.mean_kl):.2g}, the same best token in {found.same_best:.0%} of places."
        ]
    print(*lines, sep="\n", file=sys.stderr)


def _format_of(out: str) -> str:
    if (suffix := Path(out).suffix.lower()) in (".safetensors", ".gguf", ".pt", ".bin", ".ckpt"):
        raise ZooError(
            f"No format writes one {suffix} file. Name a folder, or a .pth or .onnx file, or give --format."
        )
    return {".pth": "pth", ".onnx": "onnx"}.get(suffix, "safetensors")


def _lora(file: str | None, alpha: float | None) -> Lora | None:
    """Without a file, the pairs are in the source."""
    if file is None and alpha is None:
        return None
    if alpha is None or not math.isfinite(alpha):
        raise ZooError(
            "A LoRA needs --lora-alpha, the number that it was trained with. Its file does not hold it."
        )
    return Lora({} if file is None else find_checkpoint(file).tensors(), alpha)
