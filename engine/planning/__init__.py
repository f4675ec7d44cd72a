"""What is decided about a group before its ranks start: their placement, the dtypes and the KV pool's size.

Start at group_plan.py. This package needs no torch, so `kvbaton doctor` and the launcher use it too.
"""
