"""Fine-tune a model on a file of text or chats. Run the same command again to resume."""

import argparse
import sys
from pathlib import Path

import zoo
from zoo.cli import options
from zoo.convert.overrides import read_config
from zoo.errors import ZooError
from zoo.training.folder import check_vacant
from zoo.training.methods import METHODS
from zoo.training.settings import NUMBERS, Settings

_FLAGS = {"lora": "--adapter", "full": "--model", "state": "--state"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", type=Path, metavar="DATA", help="UTF-8 text, or .jsonl")
    parser.add_argument("--out", required=True, metavar="FOLDER", help="for the log, checkpoints and result")
    parser.add_argument("--method", choices=METHODS, help="by default lora, or full with --alodlm")
    parser.add_argument(
        "--held-out", type=_held_out, metavar="FILE_OR_SHARE", help="by default a twentieth, up to 32 rows"
    )
    parser.add_argument(
        "--alodlm", nargs="?", const={}, metavar="FILE", help="turn a Qwen3 into an ALoDLM, with these keys"
    )
    group = parser.add_argument_group("settings")
    for name, number in NUMBERS.items():
        default = getattr(Settings, name, None)
        shown = number.help if default is None else f"{number.help} (default: {default})"
        group.add_argument("--" + name.replace("_", "-"), type=number.kind, metavar="N", help=shown)
    options.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    method, settings = (
        args.method or ("lora" if args.alodlm is None else "full"),
        {name: getattr(args, name) for name in NUMBERS},
    )
    Settings.of(method, settings)
    check_vacant(args.out)
    if args.alodlm is not None and method != "full":
        raise ZooError("A new ALoDLM needs --method full: it must learn its mask token's embedding.")
    loop, model = read_config(args.alodlm), options.load_model(args)
    if args.alodlm is not None:
        model = zoo.as_alodlm(model, **loop.get("model", loop))
    training = zoo.train(model, args.data, args.out, method=method, held_out=args.held_out, **settings)
    print(training)
    print(f"To use it, give a command {_FLAGS[method]} {training.path}", file=sys.stderr)


def _held_out(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
