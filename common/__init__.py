"""Code that two or more services share: settings, errors, gRPC set-up, Redis and the model's files.

Start at settings.py, which defines every flag, and at errors.py, which has the one error type.
"""
