"""Triton kernel templates: one file a strategy, plus shared fragments."""
