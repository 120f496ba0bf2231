"""Whole decoding programs in released shapes, compiled for a card that need not be here.

`python -m tests.support.offline_steps CARD [SHAPE ...]` prints a line of JSON for each precision that fits.
"""

import json
import math
import re
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from tests.support import kernels
from tests.support.offline_gpu import builder, empty_state, total_bytes
from zoo.decoding import tokens
from zoo.decoding.decoder import Rules
from zoo.decoding.looped import steps
from zoo.decoding.looped.passes import Thresholds
from zoo.decoding.sampler import Counts
from zoo.decoding.settings import Settings
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Network, family_of, preset
from zoo.weights import Dense, size_in_bytes
from zoo.weights.quantising import Quantisation
from zoo.weights.supply import parameters, shapes_of

SHAPES = "rwkv7-1.5b", "rwkv7-7.2b", "alodlm-8b", "glm4.7-flash"
GIGABYTES = {"T4": 16, "L4": 24, "A100": 80, "H100": 80}
_CAPACITY, _STRIDE = 8192, 2
_WINDOW = 15  # With 16, the scores of attention would have the shape of a store of the cache.
_NO_LAUNCH = (
    "parameter|tuple|get-tuple-element|bitcast|constant|while|conditional|call|opt-barrier|[a-z-]*-done"
)


def network_for(card, config, quantize):
    """As if every kernel had won its trial. None, if its weights do not fit."""
    family = family_of(config)
    dtype = np.dtype("float16" if card == "T4" and family.allows_float16 else "bfloat16")
    specs = Quantisation(quantize).specs(family.specs(config)) if quantize else family.specs(config)
    if size_in_bytes(specs, dtype) > 0.9 * GIGABYTES[card] * 1e9:
        return None
    old, forms = jax.__version_info__ < (0, 12), kernels.forms("overlapped" if card == "H100" else "pallas")
    if card == "T4":
        forms = Forms(unroll_layers=old and not quantize)
    elif old and card != "H100":
        forms = replace(forms, attention="xla")
    return Network(shapes_of(specs, dtype), config, Kernels(forms, forms, stride=_STRIDE))


def decoding(network, rows):
    """The function that `generate` compiles, and its arguments. The state is the second."""
    vocab, state = network.config.vocab_size, empty_state(network, rows, _CAPACITY)
    looped, zeros = network.family.decoding == "looped", np.zeros(rows, np.int32)
    rules = Rules.of([Settings(1, 1 - looped, 0, 0.9, 0, 0, {}, (), (), True)] * rows, vocab)
    rules = rules._replace(sampler=rules.sampler.pruned())
    if looped:
        progress = jax.eval_shape(lambda: steps.begin(network, batch=rows, window=_WINDOW, top=None))
        arguments = progress, rules, Thresholds(*np.zeros((3, rows), np.float32)), zeros, np.int32(1)
        return partial(steps.decode_block, left1=False, top=None), network, state, *arguments
    counts = Counts(np.zeros((rows, vocab), bool), np.zeros((rows, vocab), np.float32))
    progress = tokens.Progress(counts, zeros, zeros > 0, np.True_, np.zeros((rows, 2), np.int32))
    return partial(tokens._decode_block, top=None), network, state, progress, rules, zeros, None


def instructions(text, name=None, times=1):
    """Each unfused instruction, and how often it runs with no branch taken. Open loops run once."""
    body = re.search(rf"^{'%' + re.escape(name) + ' ' if name else 'ENTRY'}.*?^}}", text, re.S | re.M)[0]
    for line in body.splitlines():
        if found := re.match(r"\s+(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\(", line):
            yield *found.groups(), line, times
            turns = re.search(r'known_trip_count":{"n":"(\d+)', line)
            called = re.findall(r"(?:body|_computations?|to_apply)=({.*?}|\S+)", line)
            names = re.findall(r"%([\w.-]+)", " ".join(called)) * (
                found[2] in ("while", "conditional", "call")
            )
            for i, inner in enumerate(names[::-1] if "true_computation" in line else names):
                yield from instructions(text, inner, times * int(turns[1] if turns else 1) * (i == 0))


def report(program, network, state):
    """A copy is a new array with as many entries as a large matrix, or as a layer of a state or cache."""
    matrices = [x.shape[-2:] for x in parameters(network.params).values() if isinstance(x, Dense)]
    stores = [x.shape for x in jax.tree.leaves(state.memory) if x.ndim == 5]
    watched = {math.prod(s) for s in matrices if min(s) >= 1024} | {
        math.prod(s[i:]) for s in stores for i in (0, 1)
    }
    launches, waits, copies = 0, 0, set()
    for result, op, line, times in instructions(program.as_text()):
        waits += op == "conditional" or (op == "while" and "known_trip_count" not in line)
        if re.fullmatch(_NO_LAUNCH, op) or "AllocateBuffer" in line:
            continue
        launches += times
        if not re.search(r"mosaic_gpu|dynamic.update.slice|scatter", line):  # Those write in place.
            shapes = re.findall(r"\b(?!bf16\[1,16,\d+\])\w+\[[\d,]+\]", result)  # Not a padded row.
            copies |= {x for x in shapes if math.prod(json.loads(x[x.index("[") :])) in watched}
    stride = 1 if network.family.decoding == "looped" else _STRIDE
    return {
        "launches a layer": round(launches / stride / network.config.layers, 1),
        "waits": waits,
        "copies": sorted(copies),
        "callbacks": program.as_text().count("callback"),
        "total GB": round(total_bytes(program) / 1e9, 1),
        "scratch MB": round(program.memory_analysis().temp_size_in_bytes / 1e6, 1),
    }


def main(card, *shapes):
    build = builder(card)
    for shape in shapes or SHAPES:
        for quantize in (None, "int8", "int4"):
            if network := network_for(card, preset(shape), quantize):
                function, *arguments = decoding(network, 1)
                found = report(build(function, *arguments, donate_argnums=1), *arguments[:2])
                print(json.dumps({"shape": shape, "quantize": quantize} | found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
