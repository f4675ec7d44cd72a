"""Package kvbaton.v1. `make protos` regenerates the stubs."""
