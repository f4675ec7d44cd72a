"""A worker group's process, and its side of protos/v1/worker.proto.

Start at role.py, which turns the routers' commands into engine requests and the engine's output into
reports. prefill_svc and decode_svc each subclass it. transfers.py moves KV, and process.py starts the group.
"""
