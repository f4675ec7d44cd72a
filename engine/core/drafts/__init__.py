"""Speculative decoding. A draft is a guess at a sequence's next tokens, which one step checks together.

The step samples at each of the draft's positions, with the random number that it would use there anyway. It
keeps its samples up to the first that differs from the draft. So a draft changes how many tokens a step
gives, and never which. Start with drafter.py.
"""
