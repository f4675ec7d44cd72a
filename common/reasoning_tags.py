"""The tags between which a model writes its reasoning."""

THINK_START, THINK_END = "<think>", "</think>"
