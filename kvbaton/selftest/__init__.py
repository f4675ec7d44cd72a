"""`kvbaton selftest`: checks and times a device, with no network, Redis or model. Start at run.py."""
