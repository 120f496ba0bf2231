"""Reading a quantised matrix without zoo's help."""

import numpy as np

from zoo.weights import Packed


def unpacked(weight):
    """As docs/formats.md says, in float64."""
    values, scales = np.asarray(weight.values), np.float64(weight.scales)
    if isinstance(weight, Packed):
        members = [((values[..., i // 8, :] >> 4 * (i % 8)) & 15) - 8 for i in range(8 * values.shape[-2])]
        return (np.stack(members, -1) * scales[..., None]).reshape(weight.shape) * np.float64(weight.columns)[
            ..., None, :
        ]
    return values * scales.repeat(values.shape[-1] // scales.shape[-1], -1)
