"""A whole mesh in one process, on a virtual clock. Start at mesh.py.

The client, the routers, the two roles, the scheduler and the KV transfer are the real ones. The network, the
model's arithmetic and time are simulated, and there is no Redis and no gateway. A run depends only on its
seed and its requests, and waiting costs no real time.
"""
