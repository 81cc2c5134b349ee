"""`python -m q7x2_jax` is the `q7x2` command."""

from q7x2_jax._command import main

if __name__ == "__main__":
    main()
