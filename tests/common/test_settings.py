import pickle

import pytest
import typer

from kvbaton import KvbatonError
from kvbaton.cli.main import app
from kvbaton.cli.options import parse
from kvbaton.common.settings import FromLauncher, RouterSettings, ServeSettings, WorkerSettings


@pytest.mark.parametrize(("command", "kind"), [("decode", WorkerSettings), ("router", RouterSettings)])
def test_what_a_launcher_tells_its_services_has_no_flag_and_no_variable(command, kind, monkeypatch):
    monkeypatch.setenv("KVBATON_FROM_LAUNCHER", '{"address": "a"}')
    assert kind(model="m").from_launcher == FromLauncher()
    flags = [flag for each in typer.main.get_command(app).commands[command].params for flag in each.opts]
    assert [flag for flag in flags if "launcher" in flag or "digest" in flag or "table" in flag] == []
    given = kind(model="m", from_launcher=FromLauncher(core_table="ab:0"))
    assert kind.from_json(given.model_dump_json()) == given  # as a group passes it to its ranks


def test_a_pools_own_setting_overrides_the_shared_one(monkeypatch):
    monkeypatch.setenv("KVBATON_DECODE_TP", "4")
    settings = pickle.loads(pickle.dumps(ServeSettings(model="m", tp=2)))
    assert [settings.pool_settings(role)["tp"] for role in ("prefill", "decode")] == [2, 4]
    settings = ServeSettings(model="m", expert_parallel=True, decode_expert_parallel=False)
    assert [settings.pool_settings(role)["expert_parallel"] for role in ("prefill", "decode")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("tp", 0), ("device", "disk"), ("block_size", 17), ("max_batch_tokens", 0)]
)
def test_a_pools_own_setting_is_checked_like_the_shared_one(name, value):
    def problem(name):
        with pytest.raises(KvbatonError) as caught:
            parse(ServeSettings, {"model": "m", name: value})
        return caught.value.message.partition("): ")[2]

    assert problem(f"prefill_{name}") == problem(f"decode_{name}") == problem(name)
