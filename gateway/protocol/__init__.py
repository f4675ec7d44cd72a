"""The JSON bodies of the HTTP APIs.

Start at base.py, which has the rule for every field of a request. requests.py and responses.py are OpenAI's
chat and completions. The packages responses_api and messages_api translate to and from a chat.
schemas.py has the types of the replies.
"""
