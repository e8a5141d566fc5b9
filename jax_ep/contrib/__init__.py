"""Adapters for other projects. Each needs its project installed."""
