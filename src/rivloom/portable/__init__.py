"""Portable C99 from the loop IR: the same schedules and weights, for any processor."""

from rivloom.portable.module import c_source

__all__ = ["c_source"]
