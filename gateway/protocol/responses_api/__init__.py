"""OpenAI's Responses API. request.py makes a chat of a request, and reply.py a response of its output."""
