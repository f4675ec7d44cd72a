"""The static-shape back end on torch_xla, for a TPU or XLA's CPU device. Start at backend.py.

Only this package imports torch_xla.
"""
