"""The OpenAI sidecar: a translation to the router's gRPC API."""
