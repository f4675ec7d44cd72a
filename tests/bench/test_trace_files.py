"""A trace reads the same however it was saved, and a wrong one is refused with its line."""

import json

import pytest

from kvbaton import KvbatonError
from kvbaton.bench.trace import read_requests
from kvbaton.bench.traffic import Lengths, RandomTraffic, Request, TraceTraffic

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = f"{HEADER}\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48.0000000,396,109\n"
MOONCAKE = "".join(
    json.dumps({"timestamp": at, "input_length": prompt, "output_length": output, "hash_ids": []}) + "\n"
    for at, prompt, output in [(500, 374, 44), (2000, 396, 109)]
)
EXPECTED = [Request(0, 374, 44), Request(1.5, 396, 109)]
RESAVED = {
    "clean": str,
    "a BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "lower case": str.lower,
    "upper case": str.upper,
    "no last newline": str.strip,
}
RESAVED_CSV = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "empty rows and columns": lambda text: text.replace("\n", ",\n,,,\n"),
    "columns in reverse": lambda text: "\n".join(",".join(row.split(",")[::-1]) for row in text.split("\n")),
    "words in the header": lambda text: text.replace("Tokens", " tokens"),
    "time zones": lambda text: text.replace("000,", "+00:00,"),
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "trace").write_bytes(text.encode())
        return read_requests(path, 100)

    return read


@pytest.mark.parametrize("text", [AZURE, MOONCAKE], ids=["azure", "mooncake"])
@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_trace_reads_like_a_clean_one(read, text, how):
    assert read(RESAVED[how](text)) == EXPECTED


@pytest.mark.parametrize("how", RESAVED_CSV)
def test_a_spreadsheet_s_csv_reads_like_a_clean_one(read, how):
    assert read(RESAVED_CSV[how](AZURE)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (AZURE.replace("396", "many"), "line 3: contexttokens"),
        (AZURE.replace("396", "-396"), "line 3: contexttokens"),
        (AZURE.replace("396", "1,396"), "line 3: It has 4 cells"),
        (AZURE.replace(",109", ""), "line 3: generatedtokens"),
        ("\n\n" + AZURE.replace("2023-11-16", "01/02/2023"), "line 4: timestamp"),
        (AZURE.replace("ContextTokens", "Tokens"), f"line 1: .* the header {HEADER}"),
        (MOONCAKE + "{", "line 3: "),
        (MOONCAKE + "[1]", "line 3: It is not an object"),
        (MOONCAKE + '{"a":' * 100_000, "line 3: "),
        (HEADER, "has no requests"),
        ("", "has no requests"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_trace_is_refused_with_its_line(read, text, problem):
    with pytest.raises(KvbatonError, match=problem):
        read(text)


@pytest.mark.parametrize("traffic", [RandomTraffic(), TraceTraffic([*EXPECTED, Request(4, 9, 9, (1,))])])
def test_only_the_times_of_requests_depend_on_the_rate(traffic):
    slow, fast = traffic.requests(300, 2), traffic.requests(300, 20)
    assert [each.at for each in slow] == pytest.approx([10 * each.at for each in fast])
    assert [each.prompt_tokens for each in slow] == [each.prompt_tokens for each in fast]
    assert slow[-1].at == pytest.approx(150, rel=0.02)


def test_a_repeated_trace_shares_no_prefix_with_its_earlier_laps():
    first, second = TraceTraffic([Request(0, 600, 1, (7, 8))]).requests(2, 1)
    assert (len(first.hash_ids), set(first.hash_ids) & set(second.hash_ids)) == (2, set())


def test_lengths_are_a_number_or_a_range():
    assert [Lengths.parse(text, "--n") for text in ("512", " 1 - 9 ")] == [(512, 512), (1, 9)]
    for text in ("0", "9-1", "1k", "-3", ""):
        with pytest.raises(KvbatonError, match="--n is"):
            Lengths.parse(text, "--n")
