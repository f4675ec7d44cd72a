"""`kvbaton chat`."""

import sys
from contextlib import closing, suppress

from kvbaton import Client, Code, KvbatonError
from kvbaton.client.messages import Options


class Conversation:
    def __init__(self, client: Client, system: str | None, options: Options) -> None:
        self._client, self._options = client, options
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def ask(self, question: str) -> None:
        """Prints the answer as it comes. Ctrl-C ends the answer, not the conversation."""
        message, answer = {"role": "user", "content": question}, ""
        stream = self._client.stream([*self._system_messages, *self._turns, message], **self._options)
        with closing(stream), suppress(KeyboardInterrupt):
            for event in stream:
                print(event.text, end="", flush=True)
                answer += event.text
        print()
        self._turns += [message, {"role": "assistant", "content": answer}]

    def run_interactive(self) -> None:
        model, prompt = self._client.status()["model"], "\n> " if sys.stdin.isatty() else ""
        if prompt:
            with suppress(ImportError):
                import readline  # noqa: F401 (gives input() editing and history)
            print(f"Talking to {model}. /new starts over, and Ctrl-D leaves.")
        with suppress(EOFError, KeyboardInterrupt):
            while True:
                line = input(prompt).strip()
                if line == "/new":
                    self._turns = []
                elif line:
                    self._ask_or_print_error(line)

    def _ask_or_print_error(self, question: str) -> None:
        try:
            self.ask(question)
        except KvbatonError as error:
            if error.code is not Code.INVALID_ARGUMENT:
                raise
            print(f"{error.message} /new starts over.", file=sys.stderr)
