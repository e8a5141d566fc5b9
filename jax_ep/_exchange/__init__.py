"""Dispatch and combine: their API, their JAX primitives and the two backends."""
