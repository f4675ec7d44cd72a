"""`kvbaton plan`: ranks the layouts of a mesh by their predicted goodput. Start at run.py.

measure.py or datasheets.py says what a step costs. layouts.py lists the layouts, and arithmetic.py keeps the
most promising. search.py then finds the goodput of each, by trials on the simulated mesh (trial.py).
"""
