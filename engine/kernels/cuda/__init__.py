"""The CUDA back end: Triton kernels between cuBLAS products. Only this package imports Triton."""
