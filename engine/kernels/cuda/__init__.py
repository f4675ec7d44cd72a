"""The CUDA back end: cuBLAS for matrix products, and Triton kernels for the rest. Start at backend.py.

Only this package imports Triton.
"""
