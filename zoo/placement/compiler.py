"""Compiling with the options that suit a device."""

import functools
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from jax.extend import core

from zoo.placement.devices import default_device, device_of
from zoo.placement.spreading import beside, shardings_on

Out = TypeVar("Out")

# These names are experimental. Results are the same without them, only slower.
_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        # Leave sums to XLA's own loops, which widen a matrix as they read it.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        # Without it, jax 0.10 copies all the layers' states to update one.
        "xla_cpu_copy_insertion_use_region_analysis": True,
        "xla_disable_hlo_passes": ",".join(
            [
                "tree_reduction_rewriter",  # It would write out a product before summing it.
                "while-loop-invariant-code-motion",  # It would widen whole stacks of bfloat16 layers.
                "cse_barrier_expander",  # On jax 0.10 it would drop our barriers before fusion.
            ]
        ),
    },
    "gpu": {
        # It would copy every unrolled layer out of its stack before a decoding loop, doubling the memory.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
        # It would join matrices that share an input, by copying them at every step.
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
}

with jax.ensure_compile_time_eval():
    _NO_TRACE = core.get_opaque_trace_state()


@functools.cache
def compiler_options(device: jax.Device) -> dict[str, Any]:
    """The options for `device`, or none if this XLA no longer knows them."""
    options = _OPTIONS.get(device.platform, {})
    try:
        with jax.default_device(device):
            jax.jit(lambda: 0).lower().compile(options)
    except (jax.errors.JaxRuntimeError, ValueError):
        return {}
    return options


def gradient_options(device: jax.Device) -> dict[str, Any]:
    """Those that differ for a gradient, whose sums over tokens are much faster as trees."""
    disabled = compiler_options(device).get("xla_disable_hlo_passes")
    if disabled is None:
        return {}
    return {
        "xla_disable_hlo_passes": ",".join(x for x in disabled.split(",") if x != "tree_reduction_rewriter")
    }


class jit(Generic[Out]):
    """`jax.jit` with the compiler options of the arguments' device.

    Inside another transformation it is a plain `jax.jit`: only an outermost one can take options.
    """

    def __init__(self, function: Callable[..., Out], **options: Any) -> None:
        functools.update_wrapper(self, function)
        extra = options.pop("compiler_options", None) or {}
        self._nested = jax.jit(function, **options)
        self._outermost = functools.cache(
            lambda device: jax.jit(function, compiler_options=compiler_options(device) | extra, **options)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Out:
        outermost = core.get_opaque_trace_state() == _NO_TRACE
        out: Out = (self._outermost(device_of((args, kwargs))) if outermost else self._nested)(
            *args, **kwargs
        )
        return out

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self._outermost(device_of((args, kwargs))).lower(*args, **kwargs)
        return lowered

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._outermost(default_device()), name)


class Clock:
    """The time that one call has worked, with compiling kept apart."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def skip(self, seconds: float) -> None:
        self._start += seconds


class Program(Generic[Out]):
    """A function of a network, compiled ahead of time for each shape so that compiling can be timed.

    Keyword arguments are static. Compiled programs hold no weights.
    """

    def __init__(self, function: Callable[..., Out], donate: tuple[int, ...] = ()) -> None:
        self._function, self._donate = function, donate
        self._compiled: dict[Any, jax.stages.Compiled] = {}

    def __call__(self, clock: Clock, network: Any, *args: Any, **static: Any) -> Out:
        if mesh := network.kernels.mesh:
            args = beside(network, args)
        leaves, structure = jax.tree.flatten((network, args))
        device = device_of(leaves)
        key = (device, structure, *static.items(), *((x.shape, x.dtype) for x in leaves))
        if key not in self._compiled:
            start = time.perf_counter()
            options: dict[str, Any] = {"static_argnames": tuple(static), "donate_argnums": self._donate}
            if mesh:
                outputs = jax.eval_shape(functools.partial(self._function, **static), network, *args)
                options["out_shardings"] = shardings_on(mesh, outputs)
            function = jit(self._function, **options)
            with jax.default_device(device):
                self._compiled[key] = function.lower(network, *args, **static).compile()
            spent = time.perf_counter() - start
            clock.compile_seconds += spent
            clock.skip(spent)
        out: Out = self._compiled[key](network, *args)
        return out
