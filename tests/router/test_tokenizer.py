import json
import shutil

import pytest
import transformers

from kvbaton import KvbatonError
from kvbaton.client.messages import tokenize_request
from kvbaton.common.model_files import ModelFiles
from kvbaton.router.tokenizer import Tokenizer
from tests.support.tiny import BOS, REAL_MODEL

CHAT = [
    {"role": "system", "content": "Be <brief> & {{ kind }}."},
    {"role": "user", "content": "Grüße, 世界"},
    {"role": "assistant", "content": " Hi.\n"},
    {"role": "user", "content": "More"},
]
FANCY = """{% for m in messages %}
  {% if m.role == 'system' %}{% continue %}{% endif %}
  {% if m.content == 'no' %}{{ raise_exception('Roles must alternate') }}{% endif %}
  {% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}{{ strftime_now('%Y') | length }}{{ tools is none }}"""


def encode(model, prompt):
    return Tokenizer(ModelFiles.open(str(model)), 8192).encode(tokenize_request(prompt))


def expected(model, chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@pytest.mark.slow
def test_the_real_models_chats_have_the_tokens_of_transformers():
    for chat in (CHAT, CHAT[1:2]):
        assert encode(REAL_MODEL, chat) == expected(REAL_MODEL, chat)


def test_bos_is_added_once(tiny):
    assert encode(tiny(), CHAT) == expected(tiny(), CHAT)
    assert encode(tiny(), CHAT).count(BOS) == 1
    assert encode(tiny(), "a") == encode(tiny(), "<s>a") == [BOS, ord("a")]


def test_templates_in_the_tokenizer_config_with_the_extensions_of_transformers(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(KvbatonError, match="no chat template"):
        encode(folder, CHAT)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    for template in (FANCY, [{"name": "tool_use", "template": "x"}, {"name": "default", "template": FANCY}]):
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
        assert encode(folder, CHAT) == expected(folder, CHAT)
    with pytest.raises(KvbatonError, match="Roles must alternate"):
        encode(folder, [{"role": "user", "content": "no"}])
