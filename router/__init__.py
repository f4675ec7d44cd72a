"""The public gRPC API: tokenizing, admission, placement and the journal."""
