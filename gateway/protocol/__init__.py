"""The JSON bodies of OpenAI's API. Start at requests.py, then read responses.py."""
