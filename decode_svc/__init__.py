"""The decode role: takes over a prompt's KV and generates the answer."""
