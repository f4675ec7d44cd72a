"""Runs work whose cost a caller controls in processes that may crash, and that can be killed at any time.

It limits CPU time and memory. It is not a security boundary: the processes run as the service's own user.
Start with pool.py. process.py has the service's side of the processes, and child.py their own side.
"""
