"""The real text that workloads send. A model wrote all of it."""
