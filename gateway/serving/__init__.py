"""Runs a generation request through a router, and writes its reply. Start at generation.py."""
