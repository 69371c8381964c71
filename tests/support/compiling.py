import contextlib

import jax.monitoring
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from swe17_jax.distributed.sharding import AXES


@contextlib.contextmanager
def compilations():
    """The names of the programs lowered meanwhile, in any thread. Lowering comes before a cache is asked."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def imagined_mesh(platform, **sizes):
    """A mesh of accelerators that are not here. It serves to lower a program, and not to compile one."""
    device = AbstractDevice({"tpu": "TPU v5", "gpu": "NVIDIA H100 80GB HBM3"}[platform], 1, platform)
    shape, types = tuple(sizes.get(axis, 1) for axis in AXES), (AxisType.Auto,) * len(AXES)
    return AbstractMesh(shape, AXES, types, abstract_device=device)
