"""Starts and supervises a whole mesh."""
