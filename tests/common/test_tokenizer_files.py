"""What the files beside tokenizer.json change in it."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from kvbaton.client.requests import generate_request, tokenize_request
from kvbaton.common.grammars import Grammars, Vocabulary
from kvbaton.common.model.files import ModelFiles
from kvbaton.router.requests.preparation import LengthLimits, _prepare
from kvbaton.router.text.tokenizer import Tokenizer
from tests.router.test_special_tokens import allowed_after
from tests.support.tiny import END_OF_TURN, EOS

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
PIECES = ["<unk>", "<s>", "</s>", SPACE, "a", "b", f"{SPACE}a", f"{SPACE}b", "<x>"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def update(folder, name, **fields):
    path = folder / f"{name}.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def opened(folder):
    return Tokenizer.open(ModelFiles.open(str(folder)), 8192)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("config", {"eos_token_id": END_OF_TURN}),
        ("generation_config", {"eos_token_id": [END_OF_TURN]}),
        ("tokenizer_config", {"eos_token": "<eot>"}),
        ("special_tokens_map", {"eos_token": {"content": "<eot>"}}),
    ],
)
def test_a_groups_grammar_and_the_stop_rule_have_the_same_ends(folder, name, fields):
    update(folder, "generation_config", eos_token_id=EOS)
    update(folder, name, **fields)
    grammars = Grammars(Vocabulary.read(ModelFiles.open(str(folder))))
    grammars.begin("start: /ab?/")
    assert allowed_after(grammars, [*b"a"]) - {*b"b"} == opened(folder).eos_ids == {EOS, END_OF_TURN}


def test_a_constrained_answer_ends_even_if_the_files_name_no_end(folder):
    for name in ("config", "generation_config", "tokenizer_config"):
        update(folder, name, eos_token_id=None, eos_token=None)
    tokenizer = opened(folder)
    sampling = _prepare(tokenizer, generate_request("Hi", {"regex": "a"}), LengthLimits(99)).sampling
    assert allowed_after(tokenizer.grammars, [*b"a"]) == set(sampling.stop_token_ids) == {EOS}


def write_llama2_tokenizer(folder, metaspace=None, bos=True, **config):
    """As Llama 2's, or with a `metaspace` scheme, in the newer form."""
    model = tokenizers.models.BPE({p: i for i, p in enumerate(PIECES)}, [(SPACE, "a"), (SPACE, "b")])
    tokenizer = tokenizers.Tokenizer(model)
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=metaspace, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(PIECES[:3])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("config", "generation_config"):
        update(folder, name, eos_token_id=2)
    update(folder, "tokenizer_config", **{"tokenizer_class": "LlamaTokenizer"} | config)


RSTRIP = {"2": {"content": "</s>", "special": True, "rstrip": True, "normalized": False}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"legacy": False}, "<s> _a </s> b _a"),
        ({"legacy": True}, "<s> _a </s> _b _a"),
        ({"legacy": False, "metaspace": "always"}, "<s> _a </s> b _a"),
        ({"legacy": True, "metaspace": "first"}, "<s> _a </s> _b _a"),
        ({"legacy": True, "add_prefix_space": False}, "<s> a </s> b _a"),
        ({"add_prefix_space": True, "metaspace": "never"}, "<s> _a </s> b _a"),
        (
            {"legacy": False, "add_bos_token": False, "tokenizer_class": "TokenizersBackend"},
            "<s> _a </s> _b _a",
        ),
    ],
)
def test_spaces_are_added_as_in_transformers(folder, options, expected):
    write_llama2_tokenizer(folder, **options)
    ours, theirs = opened(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = ours.encode(tokenize_request("a</s>b a"))
    assert " ".join(PIECES[id] for id in ids).replace(SPACE, "_") == expected
    assert (ids, ours.decode([6, 7])) == (theirs.encode("a</s>b a"), theirs.decode([6, 7]))
    assert ours.token_report(6, None).bytes == b" a"


@pytest.mark.parametrize("kind", ["phi3", "mistral"])
def test_other_families_keep_their_tokenizer_json_as_in_transformers(tiny, tmp_path, kind):
    write_llama2_tokenizer(folder := shutil.copytree(tiny(kind), tmp_path / "model"), legacy=False)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert opened(folder).encode(tokenize_request("a</s>b")) == theirs.encode("a</s>b") == [1, 6, 2, 7]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"added_tokens_decoder": RSTRIP}, [1, 2, 5]),
        ({"additional_special_tokens": ["<x>"]}, [1, 2, 7, 8]),
    ],
)
def test_the_config_describes_added_tokens(folder, config, expected):
    write_llama2_tokenizer(folder, legacy=False, **config)
    text, theirs = "</s> b" + "<x>" * (8 in expected), transformers.AutoTokenizer.from_pretrained(folder)
    assert opened(folder).encode(tokenize_request(text)) == theirs.encode(text) == expected


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize("wanted", [True, False])
def test_add_bos_token_decides_on_a_text_prompts_bos(folder, in_file, wanted):
    write_llama2_tokenizer(folder, bos=in_file, add_bos_token=wanted)
    tokenizer = opened(folder)
    assert tokenizer.encode(tokenize_request("a")) == [1] * wanted + [6]
    assert tokenizer.encode(tokenize_request("<s>a")) == [1, 6]
