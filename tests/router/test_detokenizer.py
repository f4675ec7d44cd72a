import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvbaton.router.text.detokenizer import Detokenizer, StopChecker, StopStrings
from tests.support.tiny import byte_tokenizer

BYTES = byte_tokenizer()
# As Llama 2 and Mistral decode: byte tokens for rare characters, and no space at the very start.
PIECES = Tokenizer(models.BPE({f"<0x{b:02X}>": b for b in range(256)} | {"▁a": 256, "b": 257, "▁": 258}, []))
PIECES.decoder = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)


def streamed(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer.decode, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="�")))
def test_a_character_split_over_tokens_streams_whole(text):
    assert "".join(streamed(BYTES, list(text.encode()))) == text


@given(st.lists(st.integers(0, 258)))
def test_any_tokens_stream_as_they_decode(tokens):
    assert "".join(streamed(BYTES, tokens)) == BYTES.decode(tokens)


@given(st.lists(st.sampled_from([[256], [257], [258], list("中".encode()), list("🙂".encode())])))
def test_spaces_and_byte_tokens_of_sentencepiece(pieces):
    tokens = [token for piece in pieces for token in piece]
    assert "".join(streamed(PIECES, tokens)) == PIECES.decode(tokens)
    assert "b" + "".join(streamed(PIECES, tokens, context=[257])) == PIECES.decode([257, *tokens])


@pytest.mark.parametrize("token", [257, 0xFF])
def test_tokens_that_never_make_a_character_are_not_decoded_again_and_again(token):
    lengths = []
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or BYTES.decode(ids))
    text = "".join(map(detokenizer.push, [token] * 1000 + [97]))
    assert (text, max(lengths) <= 128) == (BYTES.decode([token] * 1000 + [97]), True)


def test_a_stray_byte_does_not_undo_the_character_before_it():
    assert "".join(streamed(PIECES, [*"中".encode(), 0xE4, 256])) == "中� a"


def plain(stops):
    return StopStrings(stops, re.compile("(?!)"), {})


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_no_part_of_a_stop_string_leaks(pieces, stops):
    text, checker, sent = "".join(pieces), StopChecker(plain(stops)), ""
    for piece in pieces:
        sent += "" if checker.found else checker.push(piece)
    matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert bool(checker.found) == bool(matches)
    assert sent + checker.flush() == (text[: min(matches)[1]] if matches else text)


@pytest.mark.parametrize(("text", "sent"), [("say EN", "say "), ("say ENX", "say ENX"), ("EEN", "E")])
def test_only_a_partial_stop_string_is_held_back(text, sent):
    assert StopChecker(plain(["END"])).push(text) == sent


def test_stop_strings_that_nearly_match_are_tried_once_for_each_character():
    class Counting(StopChecker):
        tries = 0

        def _may_become_stop(self, text):
            self.tries += 1
            return super()._may_become_stop(text)

    checker = Counting(plain(["a" * 1022 + f"{number:02}" for number in range(64)]))
    assert "".join(map(checker.push, "a" * 3000)) + checker.flush() == "a" * 3000
    assert checker.tries <= 2 * 3000
