"""One step of RWKV as an ONNX graph. `docs/converting.md` describes it."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.convert.containers.shards import bytes_of
from zoo.convert.onnx import HEAD, NEXT, START
from zoo.convert.saving import side_files
from zoo.errors import ZooError, extra
from zoo.model import Model
from zoo.models.rwkv import RWKVConfig
from zoo.models.state import as_words
from zoo.pytree import by_path
from zoo.weights import Dense
from zoo.weights.supply import Supply, cast, parameters, shapes_of, stack_of

MOST_INLINE_BYTES = 19 * 10**8  # Protobuf ends at 2 GiB.
_OPSET, _IR_VERSION = 17, 8


def write_onnx(file: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    """Large weights go to a second file, whose name has `.data` added."""
    if not isinstance(model.config, RWKVConfig):
        raise ZooError(f"Only RWKV is exported to ONNX. For {model.config.name}, use --format stablehlo.")
    if dtype.name == "bfloat16":
        raise ZooError("An ONNX file holds float32 or float16.")
    onnx = extra("onnx", "onnx")
    from zoo.exporting.jaxpr_to_onnx import Graph, Node, Stack

    shapes = shapes_of(supply.specs, dtype)
    network = replace(model.network, params=shapes)
    empty = jax.eval_shape(lambda n: n.init_state(as_words(0)), network)
    memory = by_path(empty.memory)

    def step(params: Any, token: jax.Array, memory: Any) -> Any:
        stepped = replace(network, params=params)
        hidden, after = stepped.advance(token[None], stepped.init_state(as_words(0)).replace(memory=memory))
        return stepped.head(hidden[0]), hidden[0], after.memory

    def layer(path: str, i: int) -> np.ndarray:
        inner = stack_of(parameters(shapes)[path])[1:]
        matrices = [cast(supply.read(path, (i, *index)).values, dtype, path) for index in np.ndindex(inner)]
        return np.stack(matrices) if inner else matrices[0]

    with ExitStack() as files:
        is_large = sum(map(bytes_of, jax.tree.leaves(shapes))) > MOST_INLINE_BYTES
        data = files.enter_context(file.with_name(f"{file.name}.data").open("wb")) if is_large else None
        graph = Graph(partial(_tensor, onnx, data))

        def parameter(path: str, node: Any) -> Any:
            if not isinstance(node, Dense):
                return np.float32(supply.read(path, ()))
            if stack_of(node):
                return Stack(partial(layer, path))
            return graph.constant(
                cast(supply.read(path, ()).values, dtype, path), HEAD if path == "head" else path
            )

        inputs = {"token": jax.ShapeDtypeStruct((1,), np.int32), **memory}
        jaxpr = jax.make_jaxpr(step)(shapes, inputs["token"], empty.memory)
        found = graph.run(
            jaxpr, [*(parameter(*item) for item in parameters(shapes).items()), *map(Node, inputs)]
        )
        outputs = dict(
            zip(("logits", "hidden", *(NEXT + name for name in memory)), jaxpr.out_avals, strict=True)
        )
        for name, node in zip(outputs, found, strict=True):
            graph.op("Identity", node, output=name)
        if model.config.tuned_state:
            graph.constant(np.float32(supply.read("tuned_state", ())), START)

    def described(values: dict[str, Any]) -> list[Any]:
        kind = onnx.helper.np_dtype_to_tensor_dtype
        return [
            onnx.helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in values.items()
        ]

    whole = onnx.helper.make_graph(
        graph.nodes, model.config.name, described(inputs), described(outputs), graph.constants
    )
    proto = onnx.helper.make_model(
        whole, ir_version=_IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", _OPSET)]
    )
    onnx.helper.set_model_props(proto, {name: x.decode() for name, x in side_files(model, shapes).items()})
    file.write_bytes(proto.SerializeToString())


def _tensor(onnx: Any, data: Any, name: str, array: np.ndarray) -> Any:
    if data is None or array.nbytes < 1024:
        return onnx.numpy_helper.from_array(array, name)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(
        name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL
    )
    offset = data.seek(data.tell() + -data.tell() % 2**16)  # So that it can be mapped.
    where = {
        "location": Path(data.name).name,
        "offset": offset,
        "length": data.write(np.ascontiguousarray(array).data),
    }
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
