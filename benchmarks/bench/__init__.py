"""Rivloom beside its peers, on the same models and the same simulated core. docs/benchmark.md."""
