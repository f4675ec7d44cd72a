"""Tokenization, chat templates, structured output, detokenization and tool call parsing.

Worker groups see only token ids, so all of this happens in the router. Start at input_processor.py for a
prompt, and at output_processor.py for the output.
"""
