"""The two implementations of the primitives: `cuda` and `xla`."""
