"""What runs inside a worker group, for both the prefill and the decode role. Start at core/loop.py.

Each of these imports only from those below it:

    worker/        the group's process, and what it says to the routers
    distributed/   the ranks: starting them, and sending them steps
    core/          the step loop, the scheduler and its policy
    kv/            which sequence holds which KV blocks, and the prefix cache
    planning/      where the ranks go and how large the KV pool is, decided before they start
    models/        the decoder, its loader, and the runner that takes it through one step
    kernels/       the operations that each kind of device implements
    devices/       hardware detection
    step.py        what the scheduler hands to a runner, and what it gets back
    quantization.py  the formats of weights, and their sizes
    sharding.py    which layers and heads each rank holds
"""
