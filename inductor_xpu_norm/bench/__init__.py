"""Benchmarks of operators and models beside their peers."""
