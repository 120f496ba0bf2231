"""Print the table in `docs/memory.md`, from the code behind `python -m zoo info` and `load`'s plan."""

import jax.numpy as jnp
import numpy as np

from zoo.convert.summary import footprints
from zoo.models import FAMILIES
from zoo.placement.layout import Layout

GIB = 2**30
CARDS = {
    "T4": 15 * GIB,
    "TPU v5e": 15.7 * GIB,
    "L4": 22.4 * GIB,
    "TPU v6e": 31.2 * GIB,
    "A100": 40 * GIB,
    "H100": 79.6 * GIB,
}
POOL = 0.95
FORMS = {"float32": "32", "bfloat16": "16", "int8": "8", "int4": "4"}


def table() -> str:
    rows = [["Model", *FORMS, *CARDS], ["---"] * (1 + len(FORMS) + len(CARDS))]
    for family in FAMILIES.values():
        for name, config in family.presets.items():
            if not name.endswith(("-tiny", "-mid")):
                forms = footprints(config, family.specs(config), np.dtype(jnp.bfloat16))
                needs = {bits: forms[form].needs(Layout()) for form, bits in FORMS.items()}
                most = (
                    next((bits for bits, x in needs.items() if x.device <= POOL * size), "")
                    for size in CARDS.values()
                )
                rows.append([f"`{name}`", *(f"{x.weights / 1e9:.1f}" for x in needs.values()), *most])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
