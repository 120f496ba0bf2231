"""Flags and inputs that several commands share."""

import argparse
import io
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

import zoo
from zoo.cli import steering
from zoo.convert.checkpoint import DEMO
from zoo.convert.overrides import read_config
from zoo.convert.sources import local_path
from zoo.decoding.inputs import tokenizer_of
from zoo.decoding.looped.picture import is_colourful
from zoo.decoding.settings import MODES, NUMBERS, checked
from zoo.errors import ZooError, explained
from zoo.placement.devices import device_of
from zoo.text.chat import Switches
from zoo.weights.quantising import packing_of

SOURCE_HELP = "a file, a folder, owner/repo, owner/repo/file, a URL, or demo"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def add_checkpoint_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--dtype", "--precision", default="auto", help="auto (as stored), float32, bfloat16 or float16"
    )
    parser.add_argument("--quantize", metavar="KIND", help="int8 or int4")
    parser.add_argument("--group-size", type=int, metavar="N", help="the weights that share a scale")
    parser.add_argument("--tokenizer", help="world, neox, bytes, a path or a Hub id")
    add_config_flag(parser)
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")


def add_config_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--config", "--model-config", metavar="FILE", help="JSON or YAML that overrides metadata"
    )


def add_model_flags(parser: argparse.ArgumentParser, *, edits: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help=f"{SOURCE_HELP} (the default)")
    add_checkpoint_flags(group)
    group.add_argument("--adapter", metavar="PATH", help="a LoRA adapter, or the folder of its run")
    add_device_flags(group)
    group.add_argument(
        "--mesh", type=_mesh, metavar="SIZES", help="a count of devices, or such as data=2,model=4"
    )
    group.add_argument("--max-device-memory", metavar="SIZE", help="such as 4GiB; layers beyond it stream")
    group.add_argument("--strategy", metavar="TEXT", help="such as 'cuda fp16i8 *10 -> cpu fp32'")
    group.add_argument("--max-model-len", type=int, metavar="N", help="limit the context to this many tokens")
    group.add_argument(
        "--gpu-memory-utilization", type=float, metavar="SHARE", help="of a GPU's memory, for JAX"
    )
    group.add_argument("--nccl-port", type=int, metavar="PORT", help="accepted, and not needed")
    if edits:
        steering.add_flags(parser)


def add_device_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--kernels", default="auto", help="auto, xla, numba, pallas, triton or cudnn")
    parser.add_argument("--device", help="such as cpu or cuda:1")


def load_model(args: argparse.Namespace) -> zoo.Model:
    """The model that the flags name. It has a tokenizer."""
    steering.check_flags(args)
    if args.model is None:
        print("Using the bundled toy model. Name a real one with --model PATH_OR_HUB_ID.", file=sys.stderr)
    if args.nccl_port is not None:
        print("--nccl-port is not needed, and is ignored.", file=sys.stderr)
    if (share := args.gpu_memory_utilization) is not None:
        if not 0 < share < 1:
            raise ZooError(f"--gpu-memory-utilization must be between 0 and 1, not {share}.")
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both.
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)  # Read when the first array is made.
    config = read_config(args.config) | (
        {} if args.max_model_len is None else {"max_model_len": args.max_model_len}
    )
    names = "dtype quantize group_size tokenizer revision kernels device mesh max_device_memory strategy"
    flags = {name: getattr(args, name) for name in names.split()}
    model = zoo.load(DEMO if args.model is None else args.model, config=config, **flags)
    tokenizer_of(model)
    return steering.steered(model if args.adapter is None else model.adapt(args.adapter), args)


def _mesh(text: str) -> int | dict[str, int]:
    try:
        pairs = [part.split("=") for part in text.split(",")]
        return {name.strip(): int(size) for name, size in pairs} if "=" in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a count, or such as data=2,model=4, not {text!r}"
        ) from None


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    for name, number in NUMBERS.items():
        group.add_argument("--" + name.replace("_", "-"), type=number.kind, metavar="N", help=number.help)
    group.add_argument(
        "--stop", action="append", type=_unescaped, metavar="TEXT", help=r"repeatable; \n is a newline"
    )
    group.add_argument("--stop-tokens", type=_ids, metavar="IDS", help="with commas between, or none")
    group.add_argument("--mode", choices=MODES, help="ALoDLM: how rows are committed")
    group.add_argument("--draw", action="store_true", help="ALoDLM: show the decoding on standard error")
    group.add_argument("--logit-bias", action="append", type=_bias, metavar="ID=BIAS", help="repeatable")
    group.add_argument("--state", metavar="FILE", help="start from a saved state or a state-tuning file")
    group.add_argument(
        "--thinking", action=argparse.BooleanOptionalAction, help="ask for, or skip, reasoning"
    )
    group.add_argument(
        "--reasoning-effort", metavar="WORD", help="such as low or high, if the template has it"
    )
    group.add_argument(
        "--clear-thinking", action=argparse.BooleanOptionalAction, help="drop, or keep, earlier reasoning"
    )
    group.add_argument("--tools", metavar="FILE", help="a JSON list of function schemas, for the template")
    group.add_argument("--json", action="store_true", help="print each result as one line of JSON")


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """The settings, checked as far as they can be before a model is loaded."""
    if args.logprobs is not None and not args.json:
        raise ZooError("--logprobs shows only in the output of --json.")
    numbers = {name: checked(name, value) for name in NUMBERS if (value := getattr(args, name)) is not None}
    return numbers | {
        "mode": args.mode,
        "stop": args.stop,
        "stop_tokens": args.stop_tokens,
        "logit_bias": dict(args.logit_bias or ()),
    }


def switches_from(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags ask of the chat format."""
    with explained(f"{args.tools} is not valid JSON", ValueError, RecursionError):
        tools = None if args.tools is None else json.loads(read_text(args.tools))
    return Switches(args.thinking, args.reasoning_effort, args.clear_thinking, tools).given()


def chat_state(args: argparse.Namespace, model: zoo.Model) -> zoo.State | None:
    """The state for a new conversation. One that has read tokens would be thrown away, so it is refused."""
    state = zoo.load_state(args.state, model) if args.state else None
    if state is not None and state.length.any():
        raise ZooError(
            "A chat starts afresh, or from a state-tuning file. To continue this state, use generate --raw."
        )
    return state


def read_text(path: str) -> str:
    """A UTF-8 file, or standard input for `-`, with any line ends read as newlines."""
    label = "standard input" if path == "-" else path
    with explained(f"Cannot read {label} as UTF-8 text", OSError, UnicodeDecodeError):
        data = sys.stdin.buffer.read() if path == "-" else local_path(path).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()


def show(pieces: Iterable[zoo.Piece], model: zoo.Model, args: argparse.Namespace) -> zoo.Result:
    """Print a stream as it comes, with any reasoning on standard error, or as JSON at its end."""
    if args.draw and not isinstance(model.config, zoo.ALoDLMConfig):
        raise ZooError(f"--draw shows how ALoDLM decodes, and this model is {model.config.name}.")
    thinking = False
    for piece in pieces:
        if not args.json:
            print(piece.reasoning, end="", file=sys.stderr, flush=True)
            thinking |= bool(piece.reasoning)
            if thinking and piece.text:
                print(end="\n\n", file=sys.stderr, flush=True)
                thinking = False
            print(piece.text, end="", flush=True)
    assert piece.result is not None
    where = {
        "device": str(device_of(model)),
        "dtype": model.dtype.name,
        "quantize": packing_of(model.params),
        "kernels": model.kernels.to_dict(),
    }
    print(json.dumps(piece.result.to_dict() | where) if args.json else "", flush=True)
    if args.draw and isinstance(piece.result, zoo.LoopedResult):
        print(piece.result.draw().text(colour=is_colourful(sys.stderr)), file=sys.stderr)
    return piece.result


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda found: _ESCAPES[found[1]], text)


def _ids(text: str) -> list[int]:
    try:
        return [] if text.lower() in ("", "none") else [int(token) for token in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 0,11, or none, not {text!r}") from None


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=BIAS, such as 0=-inf, not {text!r}") from None
