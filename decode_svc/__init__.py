"""The decode role: it pulls a prompt's KV from a prefill group, and generates the answer.

Start at service.py. The step loop and the talk with routers are shared with prefill, in engine/.
"""
