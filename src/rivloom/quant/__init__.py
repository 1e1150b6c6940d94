"""Quantized tensors, and the integer arithmetic that computes with them."""
