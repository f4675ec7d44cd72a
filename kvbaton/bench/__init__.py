"""`kvbaton bench`: a load generator that measures any OpenAI-compatible server.

Start at run.py. workloads/ defines what is measured, and client.py sends and times each request.
"""
