"""The graph IR: typed tensors with symbolic shapes, and a small set of primitives over them."""
