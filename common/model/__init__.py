"""A model as data, without torch: its files, its layers and its cache. Start at config.py."""
