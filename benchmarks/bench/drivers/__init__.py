"""Scripts that run in a peer's own environment, where there is no Rivloom.

Each is given a `Job`, and leaves in its folder the peer's object file and a C program that calls
its kernels as the peer's runtime would.
"""
