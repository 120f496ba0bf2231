"""Prints the seconds that fla takes for WKV7's forward and backward passes, in bfloat16 as it is trained."""

import sys

import torch
from fla.ops.rwkv7 import chunk_rwkv7
from triton.testing import do_bench

shape = (*map(int, sys.argv[1:]), 64)
r, g, k, v, key, d_y = torch.randn(6, *shape, device="cuda", dtype=torch.bfloat16)
key = torch.nn.functional.normalize(key, dim=-1)
terms = [x.clone().requires_grad_() for x in (r, -0.6 * g.sigmoid(), k, v, -key, key / 2)]


def both() -> None:
    torch.autograd.grad(chunk_rwkv7(*terms)[0], terms, d_y)


print(do_bench(both, rep=500, return_mode="min") / 1e3)
