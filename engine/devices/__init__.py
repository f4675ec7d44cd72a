"""Hardware detection, and the placement of a group's ranks on that hardware.

Start at hardware.py for the types, then read detect.py and placement.py. This package reads only local files
and environment variables: it makes no network call and loads no device runtime.

core_table.py and weight_files.py are what the groups on one host share.
"""
