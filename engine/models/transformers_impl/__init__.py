"""Serves a family that has no row with transformers' own modelling code, over our matrices and KV cache.

Start at rows.py, which runs one step. describe.py finds out whether a model fits, without its weights, and
load.py loads it. replayed_model.py makes small steps faster.
Only this package imports transformers.
"""
