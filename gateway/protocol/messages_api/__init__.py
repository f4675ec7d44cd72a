"""Anthropic's Messages API. request.py makes a chat of a request, and reply.py a message of its output."""
