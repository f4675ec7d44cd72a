"""The CUDA back end: cuBLAS for unquantized products, and Triton kernels for the rest. Start at backend.py.

Only this package imports Triton.
"""
