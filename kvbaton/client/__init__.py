"""The Python clients for the router's gRPC API. Start at blocking.py; aio.py is the same for asyncio.

Both use resumable.py, which continues a request through another router when its own fails.
"""
