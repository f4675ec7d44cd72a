"""Moves KV from the ranks of one group to those of another, over NIXL, shared memory, TCP or gRPC.

The receiving rank always pulls. Start at puller.py, then read source.py for the sending side. plan.py works
out which rank sends which layers and heads, and staging.py copies them out of a pool.
"""
