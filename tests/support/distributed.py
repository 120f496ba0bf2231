"""One of two processes that share a mesh on loopback: `python -m tests.support.distributed PORT RANK`."""

import json
import sys

import jax


def main(port, rank):
    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    import zoo
    from tests.placement.test_layouts import QWEN, SOURCES, assert_decodes_as_its_oracle
    from zoo.placement import placing

    copied, copy = [], placing.copy_into
    placing.copy_into = lambda out, *rest: copied.append(out.nbytes) or copy(out, *rest)
    model = zoo.load(QWEN, dtype="float32", mesh=2, tokenizer="bytes")
    found = {"share read": sum(copied) / sum(x.nbytes for x in jax.tree.leaves(model))}
    first = model.generate("Once", max_new_tokens=30, temperature=1, stop="e")
    found |= {
        "drawn": model.generate("more", state=first.state, max_new_tokens=9).token_ids,
        "score": model.score("upon").perplexity,
    }
    for name in SOURCES:
        assert_decodes_as_its_oracle(name, dtype="float32", mesh=2)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
