from swe17_jax.cli import main

main()
