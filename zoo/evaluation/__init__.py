"""Measuring a model with other people's benchmarks."""
