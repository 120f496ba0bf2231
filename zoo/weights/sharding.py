"""A mesh's axes, and dividing an array over one of them."""

import jax

DATA, EXPERT, MODEL = AXES = "data", "expert", "model"


def divided(mesh: jax.sharding.Mesh, shape: tuple[int, ...], axes: dict[int, str]) -> jax.NamedSharding:
    """Each of `axes` over the mesh's axis of that name. One that it does not divide stays whole."""
    names: list[str | None] = [None] * len(shape)
    for axis, name in axes.items():
        if mesh.shape.get(name, 1) > 1 and shape[axis] % mesh.shape[name] == 0:
            names[axis] = name
    return jax.NamedSharding(mesh, jax.P(*names))
