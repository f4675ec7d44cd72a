"""How many groups each pool should have. Start at demand.py, which has the arithmetic.

The router only advises. `kvbaton serve --autoscale` or Kubernetes acts on the advice.
"""
