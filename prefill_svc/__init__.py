"""The prefill role: computes a prompt, samples its first token and lends out its KV."""
