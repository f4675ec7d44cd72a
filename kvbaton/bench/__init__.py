"""Measures any OpenAI-compatible server."""
