"""The output folder: every file that a compiled model becomes."""
