"""The gateway: an HTTP server that translates OpenAI's and Anthropic's requests to the router's gRPC API.

Start at app.py for the routes. serving/ runs a generation request, and protocol/ has the JSON bodies.
"""
