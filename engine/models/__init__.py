"""The model: one decoder for every model family and device, and the loading of its weights.

Start at runner.py, which runs one step. decoder.py is the forward pass, and loader.py builds it from a
checkpoint. Neither knows any kind of layer: each kind is one file in mixers/ or feed_forward/.
"""
