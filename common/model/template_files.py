"""Reads a model's chat templates."""

from pathlib import Path
from typing import NamedTuple

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import TEMPLATE_FILES, ModelFiles


class Templates(NamedTuple):
    """Each is empty if the model has none."""

    default: str
    tool_use: str = ""

    def for_comparison(self) -> "Templates":
        """Jinja treats all line ends alike, and drops the last."""
        return Templates(*(text.replace("\r\n", "\n").removesuffix("\n") for text in self))


def read_templates(files: ModelFiles, override: str | None = None) -> Templates:
    """`override` is a file to use instead. As in transformers, template files win over the config."""
    if override:
        return Templates(_read(Path(override).expanduser()))
    paths = [files.folder / name for name in TEMPLATE_FILES]
    if any(path.is_file() for path in paths):
        return Templates(*(_read(path) if path.is_file() else "" for path in paths))
    source = files.json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {named["name"]: named["template"] for named in source}
    if isinstance(source, dict):
        return Templates(source.get("default", ""), source.get("tool_use", ""))
    return Templates(source or "")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KvbatonError(
            f"The chat template cannot be read: {error}. Give --chat-template a UTF-8 file."
        ) from None
