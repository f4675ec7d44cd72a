"""The CPU back end, on the C kernels in csrc/.

Start at backend.py. csrc/kernels.h describes the kernels' arguments and memory layouts.
"""
