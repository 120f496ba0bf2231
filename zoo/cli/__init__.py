"""The commands. Text goes to standard output, and everything else to standard error."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import jax

from zoo.cache import cache_folder
from zoo.cli import bench, chat, convert, directions, generate, info, score, train
from zoo.errors import ZooError


def main(arguments: Sequence[str] | None = None) -> int:
    """`python -m zoo`."""
    parser = argparse.ArgumentParser("python -m zoo", description="Run language models on JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, chat, score, train, directions, info, bench):
        name = command.__name__.rpartition(".")[2]
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(options)
        options.set_defaults(run=command.run)
    return _run(parser.parse_args(arguments))


def convert_main(arguments: Sequence[str] | None = None) -> int:
    """`python -m zoo.convert`."""
    parser = argparse.ArgumentParser("python -m zoo.convert", description=convert.__doc__)
    convert.add_arguments(parser)
    parser.set_defaults(run=convert.run)
    return _run(parser.parse_args(arguments))


def _run(args: argparse.Namespace) -> int:
    _keep_compiled_programs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal cannot show.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            args.run(args)
        sys.stdout.flush()
    except ZooError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        return 141
    return 0


def _keep_compiled_programs() -> None:
    """Turn on JAX's disk cache. Only the commands do: the library leaves global settings alone."""
    folder = jax.config.jax_compilation_cache_dir
    if folder is None:
        folder = cache_folder() / "compiled"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
