"""Time this device on random weights in released shapes. It needs no network."""

import argparse
import json
import sys

from zoo import bench
from zoo.cli import options
from zoo.placement.devices import default_device, parse_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", nargs="+", metavar="SHAPE", help="such as rwkv7-0.4b; by default, a few")
    parser.add_argument("--dtype", default="auto", help="auto (16 bits), float32, bfloat16 or float16")
    parser.add_argument("--quantize", help="int8 or int4")
    options.add_device_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    device = parse_device(args.device) or default_device()
    measurements = bench.measure(args.model, args.dtype, args.kernels, device, args.quantize)
    print(f"Timing {device.device_kind} ...", file=sys.stderr)
    if args.json:
        print(json.dumps({"device": device.device_kind, "measurements": [m._asdict() for m in measurements]}))
        return
    print(f"{'':52}{'rate':>10} {'':9}{'of limit':>9}{'speed-up':>10}{'compile':>10}")
    for m in measurements:
        share = "" if m.share_of_limit is None else f"{m.share_of_limit:.0%}"
        ratio = "" if m.speedup is None else f"{m.speedup:.2f}x"
        print(
            f"{m.name:52}{m.rate:10.1f} {m.unit:9}{share:>9}{ratio:>10}{m.compile_seconds:8.1f} s", flush=True
        )
