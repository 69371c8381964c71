"""The SWE-1.7 recipe for training coding agents with RL, in JAX."""
