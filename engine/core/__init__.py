"""The step loop and the scheduler. Nothing here imports torch.

Start at loop.py: schedule a step, run it, update the scheduler with its output. scheduler.py builds each
step, from the blocks that kv/manager.py grants. policy.py says how long it may take, fair_order.py whose
sequences go first, and fair_shares.py who may hold blocks. sequence.py has the states of a sequence.
"""
