"""The start-up progress that `kvbaton serve` prints."""

import json
import shlex
import shutil
import sys
import time
from typing import Any

from kvbaton.client.messages import DEFAULT_ADDRESS
from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.transformers_config import TransformersConfig
from kvbaton.engine.planning.pool_room import PoolRoom


class Progress:
    def __init__(self) -> None:
        self._started = time.monotonic()

    def report(self, topic: str, message: str) -> None:
        print(f"[{time.monotonic() - self._started:5.1f} s] {topic:<10} {message}", flush=True)

    def model(self, name: str, files: ModelFiles) -> None:
        name, config = f"{name} at commit {files.commit}" if files.commit else name, files.config
        impl = " through transformers" * isinstance(config, TransformersConfig)
        self.report("model", f"{name}: {config.family}{impl}, {config.parameters / 1e6:,.0f}M parameters")

    def ready(
        self,
        status: dict[str, Any],
        cache: CacheSpec,
        url: str,
        grpc: str,
        can_chat: bool,
        needs_api_key: bool,
    ) -> None:
        for g in status["groups"]:
            pool = str(room := PoolRoom.from_status(cache, g))
            if g["max_tokens"] > room.tokens:
                pool += " in every layer, and more with its sliding windows"
            layout = f", TP={g['tp']} x PP={g['pp']}" if len(g["ranks"]) > 1 else ""
            self.report(
                g["role"], f"{g['id']}: {g['device']}{layout}, {g['kernels']} kernels, {g['dtype']}, {pool}"
            )
        self.report("ready", f"up to {status['max_model_len']:,} tokens a request")
        body: dict[str, Any]
        if can_chat:
            route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
        else:
            route, body = "completions", {"prompt": "Once upon a time"}
        data = shlex.quote(json.dumps({"model": status["model"], **body}))
        key = ' -H "Authorization: Bearer $KVBATON_API_KEY"' if needs_api_key else ""
        lines = [
            f"\n  OpenAI API  {url}/v1\n  gRPC        {grpc}\n  Live page   {url}/",
            "\nTry it:\n",
            f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n    -d {data}",
        ]
        if can_chat:
            # `make serve` does not put its virtual environment on the PATH.
            program = "kvbaton" if shutil.which("kvbaton") else f"{shlex.quote(sys.executable)} -m kvbaton"
            lines.append(f"  {program} chat" + ("" if grpc == DEFAULT_ADDRESS else f" --address {grpc}"))
        print(*lines, "\nCtrl-C stops everything.", sep="\n", flush=True)
