"""Reads a trace of requests: Mooncake's JSON lines, or the CSV of Azure's LLM inference traces."""

import csv
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from kvbaton.bench.trace_times import TIME_NAMES, Time, parse_time, seconds_from_start
from kvbaton.bench.traffic import BLOCK_TOKENS, Arrival, Request, with_prompts
from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error

PROMPT_DIVISOR, OUTPUT_DIVISOR, MAX_PROMPT_TOKENS = 16, 4, 4096  # to suit a small model
MAX_LINE_LENGTH = 1 << 20  # characters
SEPARATORS = ",;\t|"
_MOONCAKE = "Each line is a JSON object with timestamp, input_length, output_length and hash_ids."
_AZURE = "Each row has a time such as 2023-11-16 18:15:46.68, and two whole numbers of tokens."
_Tokens = Annotated[int, Field(ge=0, le=100_000_000)]
_Parsed = tuple[Time, Request]  # the request's own time is set once the unit is known


class _MooncakeLine(BaseModel):
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...]


class _AzureRow(BaseModel):
    contexttokens: _Tokens
    generatedtokens: _Tokens


def read_requests(path: Path, max_requests: int) -> list[Request]:
    """The file's first requests, in order of time. Each has at least one token in and one out."""
    lines = _read_lines(path, max_requests + 1)
    if lines and not lines[0][1].startswith("{"):
        parse, wanted = _azure_parser(path, *lines.pop(0)), _AZURE
    else:
        parse, wanted = _parse_mooncake, _MOONCAKE
    times, requests = dict[int, Time](), list[Request]()
    for number, line in lines[:max_requests]:
        try:
            times[number], request = parse(line)
            requests.append(request)
        except (ValueError, RecursionError, csv.Error) as error:
            problem = (
                ": ".join(first_validation_error(error)) if isinstance(error, ValidationError) else error
            )
            raise KvbatonError(f"{path}, line {number}: {problem}. {wanted}") from None
    if not requests:
        raise KvbatonError(f"{path} has no requests.")
    try:
        seconds = seconds_from_start(times, is_mooncake=parse is _parse_mooncake)
    except ValueError as error:
        raise KvbatonError(f"{path}, {error}.") from None
    timed = (
        Request(at, each.prompt_tokens or 1, each.output_tokens or 1, each.hash_ids)
        for at, each in zip(seconds, requests, strict=True)
    )
    return sorted(timed, key=lambda each: each.at)


def read_trace(path: Path, max_requests: int) -> list[Arrival]:
    """The same, with shorter prompts and answers."""
    shortened = (
        replace(
            each,
            prompt_tokens=min(each.prompt_tokens // PROMPT_DIVISOR, MAX_PROMPT_TOKENS) or 1,
            output_tokens=each.output_tokens // OUTPUT_DIVISOR or 1,
        )
        for each in read_requests(path, max_requests)
    )
    return list(with_prompts(shortened, BLOCK_TOKENS // PROMPT_DIVISOR))


def _read_lines(path: Path, most: int) -> list[tuple[int, str]]:
    """With their numbers, and without the empty ones. The rest of the file may be gigabytes."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            numbered = enumerate(iter(partial(file.readline, MAX_LINE_LENGTH), ""), 1)
            filled = ((number, line) for number, line in numbered if line.strip(f'{SEPARATORS}" \n'))
            return [(number, line.strip(" \n")) for number, line in islice(filled, most)]
    except (OSError, UnicodeError) as error:
        raise KvbatonError(f"--trace cannot be read as UTF-8 text: {error}.") from None


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name)).lower()


def _parse_mooncake(text: str) -> _Parsed:
    if not isinstance(fields := json.loads(text), dict):
        raise ValueError("It is not an object")
    line = _MooncakeLine.model_validate({name.strip().lower(): value for name, value in fields.items()})
    time = parse_time({_letters(name): value for name, value in fields.items()})
    return time, Request(0, line.input_length, line.output_length, line.hash_ids)


def _azure_parser(path: Path, number: int, header: str) -> Callable[[str], _Parsed]:
    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]

    def parse(line: str) -> _Parsed:
        if any((values := cells(line))[len(names) :]):
            raise ValueError(f"It has {len(values)} cells, and the header has {len(names)}")
        fields = dict(zip(names, values, strict=False))
        row = _AzureRow.model_validate(fields)
        return parse_time(fields), Request(0, row.contexttokens, row.generatedtokens)

    separator = max(SEPARATORS, key=header.count)
    names = list(map(_letters, header.split(separator)))
    if not (set(names).issuperset(_AzureRow.model_fields) and TIME_NAMES.keys() & names):
        raise KvbatonError(
            f"{path}, line {number}: {excerpt(header)} is not a trace's start. Give a CSV with the header "
            "TIMESTAMP,ContextTokens,GeneratedTokens, or Mooncake's JSON lines."
        )
    return parse
