"""The router's gRPC services. Start at router.py. They translate calls and keep no state of a request."""
