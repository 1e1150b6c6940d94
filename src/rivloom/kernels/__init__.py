"""Kernels: generators of loop IR for fused nodes, specialised to their shapes and the target."""
