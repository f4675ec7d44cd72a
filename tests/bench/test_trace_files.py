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


def csv_with(name, *times):
    return f"{name},ContextTokens,GeneratedTokens\n{times[0]},374,44\n{times[1]},396,109\n"


def json_with(name, *times):
    lines = map(json.loads, MOONCAKE.replace("timestamp", name).splitlines())
    return "\n".join(json.dumps(line | {name: at}) for line, at in zip(lines, times, strict=True))


@pytest.mark.parametrize("write", [csv_with, json_with])
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("TIMESTAMP", (1700158546.5, 1700158548)),
        ("TIMESTAMP", (1700158546500, 1700158548000)),
        ("TIMESTAMP", (1700158546500001, 1700158548000001)),
        ("TIMESTAMP", (1700158546500000001, 1700158548000000001)),
        ("TIMESTAMP", (1.7001585465e18, 1.700158548e18)),
        ("timestamp_s", (0, 1.5)),
        ("TIMESTAMP (ms)", (500, 2000)),
        ("Timestamp [µs]", (0, 1500000)),
        ("timestamp_ns", (1000000000, 2500000000)),
    ],
    ids=str,
)
def test_a_bare_number_has_the_unit_that_its_size_or_its_name_shows(read, write, name, times):
    assert read(write(name, *times)) == EXPECTED


def test_mooncake_s_milliseconds_may_have_fractions(read):
    assert read(json_with("timestamp", 0.25, 1500.25)) == EXPECTED


@pytest.mark.parametrize(
    ("write", "times"),
    [
        (csv_with, (0, 1500)),
        (csv_with, (0, 1.5)),
        (csv_with, (45246.76, 45246.77)),  # a spreadsheet's days
        (csv_with, (20231116181546, 20231116181548)),
        (csv_with, (1700158546, 1700158548000)),
        (json_with, (0, 1.5)),
        (json_with, (0, 1500000000)),
    ],
)
def test_a_bare_number_in_an_unclear_unit_is_refused_with_the_fix(read, write, times):
    with pytest.raises(KvbatonError, match=rf"line \d: .* {times[1]} is not clear. Rename it to timestamp_s"):
        read(write("timestamp", *times))


def test_dates_and_numbers_are_not_mixed(read):
    with pytest.raises(KvbatonError, match="line 3: Its time has another form than line 2's"):
        read(csv_with("timestamp_s", "2023-11-16 18:15:46", 5))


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
