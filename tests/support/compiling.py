"""Counts the programs that JAX makes, whether it compiles them or finds them in its cache."""

import contextlib

import jax


@contextlib.contextmanager
def programs_made():
    made = []

    def listen(event, *_, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            made.append(details.get("fun_name", event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield made
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
