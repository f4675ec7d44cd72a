"""Python clients for the router."""
