"""The step loop and the scheduler. Nothing here imports torch.

Start at loop.py: schedule a step, run it, update the scheduler with its output. scheduler.py builds each
step, from the blocks that kv/manager.py grants and in the order that policy.py chooses. sequence.py has
the states of a sequence. fair_shares.py and prompt_queues.py share the group among its callers.
"""
