"""Show a checkpoint's family, sizes, memory and kernels, without loading its weights."""

import argparse
import json
from collections import Counter
from typing import Any

from zoo.cli.options import SOURCE_HELP, add_config_flag
from zoo.convert.checkpoint import DEMO
from zoo.convert.summary import summarize
from zoo.placement.devices import default_device, parse_device
from zoo.placement.memory import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("source", nargs="?", help=f"{SOURCE_HELP} (the default)")
    source.add_argument("--model", help="the same, as a flag")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    add_config_flag(parser)
    parser.add_argument("--device", help="whose kernels to show, such as cpu or cuda:1")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    device = parse_device(args.device) or default_device()
    summary = summarize(args.source or args.model or DEMO, args.revision, args.config, device)
    if args.json:
        print(json.dumps(summary))
        return
    rows = {
        "family": summary["name"],
        **{key: _brief(x) for key, x in summary["config"].items() if x and key not in ("version", "name")},
        "parameters": f"{summary['parameters']:,}",
        "stored as": summary["stored_dtype"],
        **{f"memory in {dtype}": size_text(size) for dtype, size in summary["weight_bytes"].items()},
    }
    if summary["cache_bytes_per_token"]:
        rows["cache per token"] = size_text(summary["cache_bytes_per_token"])
    if summary["state_bytes"] > 64:  # A cache alone holds only a few counters.
        rows["state per row"] = size_text(summary["state_bytes"])
    rows |= {f"{v['phase']} {v['op']}": f"{v['backend']} ({v['reason']})" for v in summary["kernels"]}
    for key, value in rows.items():
        print(f"{key:20}{value}")


def _brief(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{key} {x}" for key, x in value.items())
    if isinstance(value, tuple) and isinstance(value[0], str | bool):  # One for each layer.
        return ", ".join(f"{count} {x}" for x, count in Counter(value).items())
    return value
