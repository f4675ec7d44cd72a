"""The gateway: an OpenAI-compatible HTTP server that translates each request to the router's gRPC API.

Start at app.py for the routes. serving.py runs a generation request, and protocol/ has the JSON bodies.
"""
