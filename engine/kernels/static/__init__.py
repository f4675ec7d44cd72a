"""Plain torch in shapes that come from a few buckets, for any device that compiles what it runs."""
