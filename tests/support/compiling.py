import contextlib

import jax.monitoring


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
