"""A back end in plain torch whose shapes are padded to a few buckets, for devices that compile per shape.

Start at backend.py. The XLA back end builds on it, and an NPU uses it as it is.
"""
