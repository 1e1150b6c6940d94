"""Passes over the graph IR. Each takes a graph and returns one; none looks into nested bodies."""
