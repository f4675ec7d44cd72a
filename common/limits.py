"""Limits on requests and on a mesh. docs/api.md lists the main ones of a request."""

import re

REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
MAX_MESSAGE_BYTES = 32 << 20  # an HTTP body or a gRPC message
MAX_PUNCTUATION = {",": 2_000_000, "[{:": 300_000}  # in an HTTP body; this bounds the time to parse it
MAX_FIELDS = 256  # of a request or of a message in it, and different unknown ones in a body
MAX_STORED_RESPONSE_BYTES = 4 << 20  # with its conversation
MAX_METADATA_BYTES = 64 << 10  # of a response, as JSON; the most that OpenAI takes is less
MAX_CHOICES = 128
MAX_PROMPTS = 256  # in one completions request
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_TOKENS = 1024
MAX_BIASES = 4096
MAX_HEADER_BYTES = 64 << 10  # an HTTP request's line and headers
MAX_MESSAGES = 10_000  # in one chat
MAX_TOOLS = 512
MAX_TOP_LOGPROBS = 20
MAX_ECHOED_LOGPROBS = 1_000_000  # choices x prompt tokens x (1 + top_logprobs)
MAX_LOGPROBS = 4_000_000  # in all that a request gives
MAX_RETURNED_PROMPT_IDS = 4_000_000  # choices x prompt tokens, with return_token_ids
MAX_ECHOED_TOKENS = 40_000_000  # in all that an HTTP request gives
MAX_GRAMMAR_LENGTH = 1 << 20  # characters
MAX_SALT_LENGTH = 256
UPLOAD_SECONDS = 120  # for an HTTP request's headers to arrive, and again for its body
SLOW_READER_SECONDS = 300  # how long a caller may leave its stream unread
SANDBOX_SECONDS = 10  # of CPU time, to prepare a request or to compute its next grammar masks
SANDBOX_BYTES = 1 << 30  # for the same
MAX_UPLOAD_BYTES = 256 << 20  # of all the bodies that a gateway is reading or has yet to parse
MAX_CONNECTIONS = 16_384  # to a gateway or a router
MAX_ISOLATED_CRASHES = 2  # of groups, or of routers, before their cause is given up
ISOLATED_TURN_SECONDS = 10  # the longest that a router starts no other request that may crash it
MAX_ADAPTERS = 256
MAX_LORA_RANK = 1024
MAX_BATCH_TOKENS = 16_384  # in a step
MAX_GROUPS = 1000  # in a pool that `serve` runs
