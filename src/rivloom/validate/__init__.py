"""Checks that every compiled program passes before anything is written."""
