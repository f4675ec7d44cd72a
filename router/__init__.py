"""The router: it serves the public gRPC API, and sees each request through the worker groups.

To follow a request, start at requests/manager.py. app.py puts the parts together, and main.py runs them as
a process. Each of these imports only from those below it:

    api/        the gRPC services
    requests/   admission, a request's state, its attempts at worker groups, and the journal
    scaling/    how many groups each pool should have
    workers/    the worker groups: finding them, talking to them and choosing among them
    text/       prompts to tokens, and tokens to text and tool calls
"""
