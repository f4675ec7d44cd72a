"""The `kvbaton` command line: its commands, their flags and their output. Start at main.py."""
