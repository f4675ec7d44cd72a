"""The gRPC contracts and their generated stubs. Start at v1/router.proto, the public API."""
