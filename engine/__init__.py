"""The scheduler and block pool, the runner, and the worker process around them."""
