"""A request's life in the router. Start at manager.py.

admission.py and validation.py turn a call into a `RouterRequest` (request.py). dispatcher.py keeps an
`Attempt` (attempt.py) running for each unfinished choice, and starts a new one when a group is lost.
journal.py saves requests to Redis, so that another router can resume them. queue.py and key_limits.py
refuse what is too much. group_crashes.py and router_crashes.py find a request that crashes services.
timings.py follows a request's phases.
"""
