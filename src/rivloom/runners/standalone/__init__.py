"""Simulates any static executable, with the little that it needs of Linux or of a host."""
