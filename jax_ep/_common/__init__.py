"""What every package uses: argument checks, named axes, number formats and JAX's internals."""
