"""Targets: which instructions a machine has, how long they take, and its memories."""

from rivloom.targets.files import DEFAULT_TARGET, built_in_targets, load_target, target_text
from rivloom.targets.model import Memory, Target

__all__ = ["DEFAULT_TARGET", "Memory", "Target", "built_in_targets", "load_target", "target_text"]
