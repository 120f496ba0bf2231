"""Turning a jaxpr into ONNX nodes. It knows only the operations that one step of RWKV needs.

`jax2onnx` does not run on current jaxes. Here scans are unrolled, and whatever depends only on
constants is computed, so that each layer's matrices become tensors of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

_SAME = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "exp", "tanh", "max")},
    "logistic": "Sigmoid",
}


class Node(NamedTuple):
    """A value that the graph computes."""

    name: str


class Stack(NamedTuple):
    """Constants that a scan takes one at a time, and that are read only then."""

    read: Callable[[int], np.ndarray]


class Graph:
    """`store(name, array)` makes each constant's tensor. Arithmetic is in float32."""

    def __init__(self, store: Callable[[str, np.ndarray], onnx.TensorProto]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._store = store

    def constant(self, array: Any, name: str | None = None) -> Node:
        self.constants.append(self._store(name or f"c{len(self.constants)}", np.asarray(array)))
        return Node(self.constants[-1].name)

    def op(self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> Node:
        """A list among the `inputs` stands for int64 values."""
        nodes = (
            x if isinstance(x, Node) else self.constant(np.array(x, np.int64) if isinstance(x, list) else x)
            for x in inputs
        )
        names, output = [node.name for node in nodes], output or f"n{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [output], **attributes))
        return Node(output)

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        """Each argument and result is a `Node`, an array or a `Stack`."""
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*inner.constvars, *inner.invars), (*jaxpr.consts, *arguments), strict=True))

        def value(var: Any) -> Any:
            return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

        for eqn in inner.eqns:
            values.update(zip(eqn.outvars, self._apply(eqn, list(map(value, eqn.invars))), strict=True))
        return list(map(value, inner.outvars))

    def _apply(self, eqn: Any, x: list[Any]) -> Sequence[Any]:
        name, p = eqn.primitive.name, eqn.params
        shape, first = list(eqn.outvars[0].aval.shape), eqn.invars and eqn.invars[0].aval
        if name == "scan":
            return self._scan(eqn, x)
        if name == "jit" and p["name"] == "matmul":
            rows = self.op("Reshape", x[0], [-1, first.shape[-1]])
            return [self.op("Reshape", self.op("Gemm", rows, self._wide(x[1]), transB=1), shape)]
        if name == "jit":
            return self.run(p["jaxpr"], x)
        if not any(isinstance(value, Node) for value in x):
            found = eqn.primitive.bind(*x, **p)
            return list(map(np.asarray, found if eqn.primitive.multiple_results else [found]))
        match name:
            case "optimization_barrier":
                return x
            case "split" | "unstack":
                sizes = p.get("sizes", [1] * len(eqn.outvars))
                parts = (
                    self._part(x[0], p["axis"], end - n, end)
                    for n, end in zip(sizes, np.cumsum(sizes), strict=True)
                )
                return [
                    self.op("Reshape", part, list(out.aval.shape))
                    for part, out in zip(parts, eqn.outvars, strict=True)
                ]
        return [self._single(name, x, p, shape, first)]

    def _single(self, name: str, x: list[Any], p: Any, shape: list[int], first: Any) -> Node:
        match name:
            case _ if name in _SAME:
                return self.op(_SAME[name], *x)
            case "convert_element_type" if p["new_dtype"] == np.float32:
                return self._wide(*x)
            case "rsqrt":
                return self.op("Reciprocal", self.op("Sqrt", *x))
            case "integer_pow":
                return self.op("Pow", *x, np.float32(p["y"]))
            case "reduce_sum":
                return self.op("ReduceSum", *x, list(p["axes"]), keepdims=0)
            case "select_n":
                return self.op("Where", x[0], x[2], x[1])
            case "reshape" | "squeeze":
                return self.op("Reshape", *x, shape)
            case "transpose":
                return self.op("Transpose", *x, perm=p["permutation"])
            case "concatenate":
                return self.op("Concat", *x, axis=p["dimension"])
            case "broadcast_in_dim":
                sizes = dict(zip(p["broadcast_dimensions"], first.shape, strict=True))
                return self.op(
                    "Expand", self.op("Reshape", *x, [sizes.get(i, 1) for i in range(len(shape))]), shape
                )
            case "slice" | "dynamic_slice" if not p.get("strides"):
                starts = list(p.get("start_indices", x[1:]))
                return self.op("Slice", x[0], starts, list(np.add(starts, shape)))
            case "dynamic_update_slice" if not any(x[3:]):  # Of one layer.
                return self.op("ScatterND", x[0], [[x[2]]], x[1])
            case "gather":  # Of the embedding.
                return self.op("Reshape", self.op("Gather", *x), shape)
        raise NotImplementedError(f"ONNX export lacks the operation {name}")

    def _scan(self, eqn: Any, x: list[Any]) -> list[Any]:
        """What is scanned has one more axis outside the body than in it."""
        body = eqn.params["jaxpr"]
        scanned = sum(var.aval.ndim > aval.ndim for var, aval in zip(eqn.invars, body.in_avals, strict=True))
        carried = sum(
            var.aval.ndim == aval.ndim for var, aval in zip(eqn.outvars, body.out_avals, strict=True)
        )
        fixed = len(x) - scanned - carried
        carry, steps = x[fixed : fixed + carried], []
        for i in range(eqn.params["length"]):
            items = (
                z.read(i)
                if isinstance(z, Stack)
                else self.op("Gather", z, np.int64(i))
                if isinstance(z, Node)
                else z[i]
                for z in x[fixed + carried :]
            )
            found = self.run(body, [*x[:fixed], *carry, *items])
            carry = found[:carried]
            steps.append([self.op("Unsqueeze", y, [0]) for y in found[carried:]])
        return [*carry, *(self.op("Concat", *ys, axis=0) for ys in zip(*steps, strict=True))]

    def _part(self, x: Node, axis: int, start: int, end: int) -> Node:
        return self.op("Slice", x, [start], [end], [axis])

    def _wide(self, x: Any) -> Node:
        return self.op("Cast", x, to=onnx.TensorProto.FLOAT)
