"""One decoder for every family and device, and the reading of its weights."""
