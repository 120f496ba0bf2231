"""Measure how well a model predicts a text, and how far another model's predictions lie from its own."""

import argparse
import json

import zoo
from zoo.cli import options
from zoo.errors import ZooError

_ROWS = {
    "tokens": "tokens      {}",
    "logprob": "logprob     {:.3f}",
    "perplexity": "perplexity  {:.4f}",
    "bits_per_byte": "bits/byte   {:.4f}",
    "kl": "kl          {:.6f}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "file", nargs="?", default="-", help="UTF-8 text of any length; by default, standard input"
    )
    source.add_argument("--text", help="score this in place of a file")
    parser.add_argument("--context", metavar="TEXT", help="read first, and not scored")
    parser.add_argument("--state", metavar="FILE", help="start from a saved state or a state-tuning file")
    parser.add_argument(
        "--kl", metavar="SOURCE", help="also give the mean KL from this model, loaded as it is stored"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each token's log-probability")
    options.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.kl is not None and (args.context or args.state):
        raise ZooError("--kl compares the models from an empty state, so leave out --context and --state.")
    text = options.read_text(args.file) if args.text is None else args.text
    model = options.load_model(args)
    placement = {name: getattr(args, name) for name in ("tokenizer", "kernels", "device", "mesh")}
    other = None if args.kl is None else zoo.load(args.kl, **placement)
    score = model.score(
        text, context=args.context, state=None if args.state is None else zoo.load_state(args.state, model)
    )
    summary = {
        "tokens": len(score.token_ids),
        "logprob": score.logprobs.sum(dtype=float),
        "perplexity": score.perplexity,
        "bits_per_byte": score.bits_per_byte,
    } | ({"kl": zoo.kl(other, model, text)} if other else {})
    if args.json:
        print(json.dumps(summary | {"token_ids": score.token_ids, "logprobs": score.logprobs.tolist()}))
    else:
        print(*(_ROWS[name].format(value) for name, value in summary.items()), sep="\n")
