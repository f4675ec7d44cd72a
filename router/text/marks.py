"""Numbers that are added to a chat's texts, to find those in the rendered prompt."""

import re
import secrets


class Marks:
    def __init__(self) -> None:
        self._prefix = str(
            10**17 + secrets.randbelow(10**17)
        )  # digits, which no filter of a template changes
        self.pattern = re.compile(rf"{self._prefix}(\d{{9}})")  # its group is the number

    def of(self, number: int) -> str:
        return f"{self._prefix}{number:09}"
