"""The prefill role: it computes a prompt, samples the first token, and holds the KV for a decode group.

Start at service.py. The step loop and the talk with routers are shared with decode, in engine/.
"""
