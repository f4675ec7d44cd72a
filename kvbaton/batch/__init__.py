"""`kvbaton batch`: runs a file of requests in OpenAI's batch format. Start at run.py."""
