"""Moves KV between ranks: who needs which slice, and the transports."""
