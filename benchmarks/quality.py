"""What quantising costs: KL from float32 and perplexity on a text, in prefill and a token at a time.

    python benchmarks/quality.py SOURCE TEXT [--tokenizer NAME]

Q4_0 is `gguf`'s rounding of the matrices that int4 rounds. Its others are as int4 has them.
"""

import argparse
from pathlib import Path

import gguf
import jax
import numpy as np

import zoo
from zoo.weights import Dense, Packed, map_matrices

Q4_0 = gguf.GGMLQuantizationType.Q4_0


@zoo.jit
def prefill(model: zoo.Model, tokens: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model.forward(tokens[None])[0][0])


@zoo.jit
def decode(model: zoo.Model, tokens: jax.Array) -> jax.Array:
    def step(state: zoo.State, token: jax.Array) -> tuple[zoo.State, jax.Array]:
        logits, state = model.forward(token[None, None], state)
        return state, jax.nn.log_softmax(logits[0, 0])

    return jax.lax.scan(step, model.init_state(1, len(tokens)), tokens)[1]


def as_q4_0(rounded: Dense, original: Dense) -> Dense:
    if not isinstance(rounded, Packed):
        return rounded
    values = gguf.dequantize(gguf.quantize(np.asarray(original.array(), np.float32), Q4_0), Q4_0)
    return Dense(jax.numpy.asarray(values, original.dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--windows", type=int, default=40, help="of 512 tokens")
    parser.add_argument("--decoded", type=int, default=40, help="how many of them are also decoded")
    args = parser.parse_args()

    exact = zoo.load(args.source, tokenizer=args.tokenizer, dtype="float32", kernels="xla")
    models = {kind: zoo.load(args.source, dtype=args.dtype, quantize=kind) for kind in ("int8", "int4")}
    models["Q4_0"] = exact.replace(
        params=map_matrices(
            as_q4_0, zoo.load(args.source, dtype="float32", quantize="int4").params, exact.params
        )
    )
    windows = np.reshape(
        exact.tokenizer.encode(args.text.read_text("utf-8-sig"))[: 512 * args.windows], (-1, 512)
    )
    rows: dict[str, list[tuple[float, float]]] = {}
    for i, tokens in enumerate(windows):
        p, next_ones = np.asarray(prefill(exact, tokens)), (np.arange(511), tokens[1:])
        for name, model in models.items():
            for run in (prefill, decode)[: 1 + (i < args.decoded and name != "Q4_0")]:
                q = np.asarray(run(model, tokens))
                found = (np.exp(p) * (p - q)).sum(-1).mean(), (p - q)[next_ones].mean()
                rows.setdefault(f"{name}, {run.__name__}", []).append(found)
    print("| | Tokens | Mean KL | Perplexity |\n" + "|---" * 4 + "|")
    for name, found in rows.items():
        kl, loss = np.mean(found, 0)
        print(f"| {name} | {512 * len(found)} | {kl:.2g} | {np.expm1(loss):+.2%} |")
    packed = [
        x for x in jax.tree.leaves(models["int4"], lambda x: isinstance(x, Packed)) if isinstance(x, Packed)
    ]
    bits = 8 * sum(x.nbytes for x in jax.tree.leaves(packed)) / sum(np.prod(x.shape) for x in packed)
    print(f"\nint4 has {bits:.2f} bits a weight.")


if __name__ == "__main__":
    main()
