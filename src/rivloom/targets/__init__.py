"""Targets: which instructions a machine has, how long they take, and its memories."""

from rivloom.options import DEFAULT_TARGET
from rivloom.targets.files import built_in_targets, load_target
from rivloom.targets.model import Memory, Target
from rivloom.targets.text import target_text

__all__ = ["DEFAULT_TARGET", "Memory", "Target", "built_in_targets", "load_target", "target_text"]
