"""The back ends: the matrix products, attention and sampling that the decoder runs on each device.

Start at interface.py, then read reference.py, which implements it in plain torch. runtimes.py picks a back
end: native/ for CPUs, cuda/ for NVIDIA GPUs, xla/ for TPUs, and static/ for any other torch device.
capabilities.py says what each can do.
"""
