"""Lets `kvbaton serve` take a command line, and a --config file, that were written for `vllm serve`."""

import json
import os
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from kvbaton.cli.vllm_flags import MANY, RULES, SAME_AS, Outcome, outcome_of
from kvbaton.common.errors import KvbatonError, excerpt

Flags = dict[str, list[str]]  # each flag's values
_REPEATED = {"--api-key", "--lora-modules"}  # those with a rule that may be given several times


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args:
            return super().parse_args(ctx, args)
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        switches = {flag for option in options if option.is_flag for flag in option.opts}
        own = {flag: 0 if o.is_flag else MANY if o.multiple else 1 for o in options for flag in o.opts}
        outcome = translate(args, own)
        os.environ.update(outcome.variables)
        print(outcome.note, end="", file=sys.stderr, flush=True)
        model = outcome.flags.pop("--model", [])
        words = [flag for flag in outcome.flags if flag in switches]
        words += [f"{flag}={value}" for flag, values in outcome.flags.items() for value in values]
        return super().parse_args(ctx, [*words, "--", *model])


def translate(arguments: list[str], own: Mapping[str, int]) -> Outcome:
    """`own` has kvbaton's flags: 0 for one without a value, and MANY for one that may be repeated."""
    max_values = {flag: min(count, 1) for flag, count in own.items()}
    max_values |= dict.fromkeys(["--model", "--config", *SAME_AS], 1)
    max_values |= {flag: rule.max_values for flag, rule in RULES.items()}
    repeated = _REPEATED | {flag for flag, count in own.items() if count == MANY}
    given, open_lists = _read_arguments(arguments, max_values, repeated)
    from_file = _read_config(Path(given.pop("--config")[0]), max_values) if "--config" in given else {}
    if open_lists and "--model" not in from_file | given:  # as in `--api-key KEY MODEL`
        if len(open_lists) > 1:
            raise KvbatonError("It is not clear which word is the model. Put it first, after `serve`.")
        ((flag, index),) = open_lists
        given["--model"] = [given[flag].pop(index)]

    flags, notes, variables, merged = Flags(), "", dict[str, str](), from_file | given
    for flag in [*(flag for flag in from_file if flag not in given), *given]:  # so the command line wins
        outcome = outcome_of(flag, merged)
        for name, values in outcome.flags.items():
            flags[name] = flags.pop(name, []) * (name in repeated) + values
        notes += f"kvbaton: {flag} {outcome.note}.\n" * bool(outcome.note)
        variables |= outcome.variables
    return Outcome(flags, notes, variables)


def _read_arguments(
    arguments: list[str], max_values: Mapping[str, int], repeated: set[str]
) -> tuple[Flags, list[tuple[str, int]]]:
    """Also returns the flag and the index of each value that could be the model instead."""
    flags, words, open_lists = Flags(), list(arguments), []
    while words:
        if (word := words.pop(0)) == "--" or not word.startswith("-"):
            models = [words.pop(0) for _ in range(len(words))] if word == "--" else [word]
            flags["--model"] = flags.get("--model", []) + models
            continue
        name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag = _known(name, max_values)
        if flag == "--hf-token" and not equals and (not words or words[0].startswith("-")):
            equals, value = "=", "true"  # the only flag whose value is optional
        values = [value] if equals else [words.pop(0)] if words and max_values[flag] else []
        if bool(values) != bool(max_values[flag]) and not (equals and flag in RULES):
            raise KvbatonError(f"{flag} {'needs a' if max_values[flag] else 'takes no'} value.")
        while not equals and words and len(values) < max_values[flag] and not words[0].startswith("-"):
            values.append(words.pop(0))
        flags[flag] = flags.pop(flag, []) * (flag in repeated) + values
        open_lists += [(flag, len(flags[flag]) - 1)] * (len(values) > 1)
    return flags, open_lists


def _read_config(path: Path, max_values: Mapping[str, int]) -> Flags:
    """The file maps each flag's name to its value."""
    import yaml

    try:
        config = yaml.load(path.expanduser().read_bytes(), yaml.BaseLoader) or {}  # every scalar stays text
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise KvbatonError(f"--config {path} cannot be read: {' '.join(str(error).split())}.") from None
    if not isinstance(config, dict):
        raise KvbatonError(f"--config {path} must have lines of the form `max-model-len: 4096`.")
    flags = Flags()
    for name, value in config.items():
        flag = _known(f"--{name.lstrip('-')}", max_values, f"--config {path}: ")
        word = value.lower() if isinstance(value, str) else None
        if word in ("", "~", "null") or value == []:
            continue
        if not max_values[flag] and word in ("false", "no", "off", "0"):
            flags |= {opposite: []} if (opposite := f"--no-{flag[2:]}") in max_values else {}
        elif not max_values[flag]:
            if word not in ("true", "yes", "on", "1") and flag not in RULES:
                raise KvbatonError(f"--config {path}: {name} must be true or false.")
            flags[flag] = []
        else:
            flags[flag] = [_as_argument(item) for item in (value if isinstance(value, list) else [value])]
    return flags


def _as_argument(value: Any) -> str:
    """An object is passed on as JSON, in which YAML's numbers and booleans have their types again."""
    import yaml

    def typed(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: typed(item) for key, item in node.items()}
        if isinstance(node, list):
            return list(map(typed, node))
        return yaml.safe_load(node) if re.fullmatch(r"(?i)true|false|null|-?\d+(\.\d+)?", node) else node

    return value if isinstance(value, str) else json.dumps(typed(value))


def _known(name: str, max_values: Mapping[str, int], where: str = "") -> str:
    """vLLM also takes underscores, and --flag.key for one key of a flag's JSON."""
    flag, dot, _ = name.replace("_", "-").partition(".")
    if flag not in max_values:
        close = get_close_matches(flag, max_values, 1, 0.85)
        hint = f"Did you mean {close[0]}?" if close else "Leave it out, or see `kvbaton serve --help`."
        raise KvbatonError(f"{where}No such option: {excerpt(name)}. {hint}")
    if dot and flag in ("--speculative-config", "-sc", "--default-chat-template-kwargs"):
        raise KvbatonError(f"{where}Give {flag} as one JSON object, not as {excerpt(name)}.")
    return flag
