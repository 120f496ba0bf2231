"""Train the bundled model, a byte-level RWKV-7, from random weights.

    python examples/train_demo.py OUT TEXT [TEXT ...]

`zoo/demo/README.md` names the texts that the bundled copy was trained on.
"""

import argparse
import math
from pathlib import Path

import zoo

CONFIG = zoo.RWKVConfig(
    "7", vocab_size=256, layers=4, width=128, ffn_width=512, heads=2,
    decay_rank=16, rate_rank=16, value_rank=16, gate_rank=32,
)  # fmt: skip
SETTINGS = {"length": 128, "batch_size": 16, "learning_rate": 4e-3, "warmup": 0.05, "weight_decay": 0.1}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()

    model = zoo.random(CONFIG, tokenizer="bytes")
    training = zoo.train(model, args.texts, args.out, method="full", steps=args.steps, **SETTINGS)
    print(f"{training.path}: {training.held_out_loss / math.log(2):.3f} bits per byte, held out")
