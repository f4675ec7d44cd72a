"""A model as data, without torch: its files, its layers and its cache.

Start at config.py and layers.py, which are the only source of a model's shapes and sizes. families.py makes
them from a config.json.
"""
