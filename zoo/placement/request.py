"""What a caller asks for by the arguments that `load` and `random` share, and the params that it leads to."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from zoo.errors import ZooError
from zoo.layers.kernels import Kernels
from zoo.models import Config, family_of
from zoo.models.family import require_weights
from zoo.placement.choice import check_request, choose_kernels
from zoo.placement.devices import native_dtype, parse_device
from zoo.placement.layout import Layout, parse_mesh
from zoo.placement.memory import Footprint, fitted, parse_size
from zoo.placement.placing import placed
from zoo.placement.strategy import Strategy
from zoo.weights import parse_dtype
from zoo.weights.quantising import Quantisation, quantised
from zoo.weights.supply import Supply


@dataclass(frozen=True)
class Request:
    dtype: np.dtype | None
    quantisation: Quantisation | None
    kernels: str
    layout: Layout
    budget: int | None
    strategy: Strategy | None

    @classmethod
    def of(
        cls,
        dtype: Any = "auto",
        quantize: Any = None,
        group_size: Any = None,
        kernels: str = "auto",
        device: Any = None,
        mesh: Any = None,
        max_device_memory: Any = None,
        strategy: Any = None,
    ) -> Self:
        """It checks all that it can without a model."""
        check_request(kernels)
        dtype = None if isinstance(dtype, str) and dtype == "auto" else dtype
        if strategy is not None:
            given = {
                "dtype": dtype,
                "quantize": quantize,
                "device": device,
                "mesh": mesh,
                "max_device_memory": max_device_memory,
            }
            for name in (name for name, value in given.items() if value is not None):
                raise ZooError(f"A strategy sets the precision and the devices, so leave {name} unset.")
            strategy = Strategy.of(strategy)
            dtype, quantize = strategy.lead.dtype, strategy.lead.quantize
        device = parse_device(device)
        mesh = parse_mesh(mesh, device)
        return cls(
            dtype=None if dtype is None else parse_dtype(dtype),
            quantisation=Quantisation.of(quantize, group_size),
            kernels=kernels,
            layout=Layout(mesh=mesh) if mesh else Layout(device),
            budget=parse_size(max_device_memory),
            strategy=strategy,
        )

    def layout_for(self, config: Config) -> Layout:
        return self.strategy.layout(config.layers) if self.strategy else self.layout

    def dtype_for(self, config: Config, stored: np.dtype) -> np.dtype:
        """Of the matrices."""
        dtype = native_dtype(stored, self.layout_for(config).lead) if self.dtype is None else self.dtype
        if dtype != np.float16 or family_of(config).allows_float16:
            return dtype
        if self.dtype is not None:
            raise ZooError(f"{config.name} can overflow in float16. Use bfloat16 or float32.")
        return np.dtype(np.float32) if stored == np.float16 else stored

    def plan(self, config: Config, supply: Supply, stored: np.dtype) -> Layout:
        """Where the weights will lie. It reads none, and raises if they cannot fit."""
        if self.quantisation or self.budget or self.strategy or self.layout.mesh:
            require_weights(config)
        dtype, rounded = self.dtype_for(config, stored), quantised(supply, self.quantisation)
        mapped = supply.mapped is not None and rounded is supply and dtype == stored
        return fitted(
            Footprint(config, rounded.specs, dtype),
            self.layout_for(config),
            self.budget,
            mapped=mapped,
            is_strategy=bool(self.strategy),
        )

    def fulfil(self, config: Config, supply: Supply, stored: np.dtype) -> tuple[Any, Kernels]:
        """The params, and their kernels."""
        layout, dtype = self.plan(config, supply, stored), self.dtype_for(config, stored)
        rounded = quantised(supply, self.quantisation)
        kernels = choose_kernels(self.kernels, config, rounded.specs, dtype, layout.lead, layout.mesh)
        with jax.default_device(layout.device or jax.config.jax_default_device):  # For the rounding.
            params = placed(rounded, dtype, layout, by_input=kernels.skips_zeros)
        return params, kernels
