"""The static kernels on torch_xla: a TPU, or XLA's CPU device. Only this package imports torch_xla."""
