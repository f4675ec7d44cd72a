"""The formats in which model families write tool calls. base.py says what a format's class must do."""

from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tool_formats.harmony import Harmony
from kvbaton.router.text.tool_formats.json_calls import Granite, Hermes, Llama, Mistral, NemotronNano
from kvbaton.router.text.tool_formats.literal_calls import Gemma4, Lfm2
from kvbaton.router.text.tool_formats.named_calls import DeepSeek, DeepSeekV31, KimiK2, MistralArgs
from kvbaton.router.text.tool_formats.nested_tags import MiniMaxM3
from kvbaton.router.text.tool_formats.xml_calls import (
    DeepSeekV4,
    DeepSeekV32,
    Glm45,
    Glm47,
    MiniMaxM2,
    QwenXml,
)

# By the values of `AnswerFormat.dialect`, which the journal stores. The first that fits a template is used.
TOOL_CALL_FORMATS: dict[str, ToolCallFormat] = {
    format.name: format
    for format in (
        *(Harmony(), Gemma4(), KimiK2(), MiniMaxM3(), MiniMaxM2()),
        *(DeepSeekV4(), DeepSeekV32(), Glm47(), Glm45()),
        *(QwenXml(), Hermes(), MistralArgs(), Mistral(), DeepSeekV31(), DeepSeek(), Granite()),
        *(NemotronNano(), Lfm2(), Llama()),
    )
}
DEFAULT_FORMAT = TOOL_CALL_FORMATS[Hermes.name]


def detect_format(template: str, parser: str = "auto") -> ToolCallFormat | None:
    """`parser` is --tool-call-parser. None if that is auto, and the template shows no format."""
    formats = [f for f in TOOL_CALL_FORMATS.values() if parser in ("auto", *f.parser_names)]
    return next((f for f in formats if f.fits(template)), None if parser == "auto" else formats[-1])
