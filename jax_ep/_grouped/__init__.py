"""What runs under `grouped_matmul`: its primitives, and one module for each path."""
