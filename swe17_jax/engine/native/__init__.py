"""Our own sampling engine, in JAX."""
