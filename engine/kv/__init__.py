"""A group's KV blocks: who holds them, and the prefix cache. Start at manager.py.

common/model/cache.py says what a part, a block and a page are.

The tensors themselves belong to a back end in kernels/. transfer_memory.py exposes them to KV transfers,
and to the disk tier in rank_disk.py.
"""
