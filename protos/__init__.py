"""The gRPC contracts and their generated stubs."""
