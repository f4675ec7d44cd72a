"""The fused operations that a back end supplies to the decoder."""
