"""Loads and saves the MoE layers of published checkpoints."""
