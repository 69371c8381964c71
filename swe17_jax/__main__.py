"""`python -m swe17_jax` is the `swe17` command."""

from swe17_jax.commands import main

main()
