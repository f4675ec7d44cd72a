"""Limits on what a request may bring. docs/api.md lists them."""

MAX_MESSAGE_BYTES = 32 << 20  # an HTTP body or a gRPC message
MAX_CHOICES = 128
MAX_PROMPTS = 256  # in one completions request
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_TOKENS = 1024
