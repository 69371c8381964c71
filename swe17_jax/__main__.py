from swe17_jax.commands import main

main()
