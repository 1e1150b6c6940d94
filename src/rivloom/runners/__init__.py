"""Ways to run a compiled program, the data that it runs on, and the check of its results."""
