"""Lets `kvbaton serve` take a command line, and a --config file, that were written for `vllm serve`."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import dropwhile
from pathlib import Path
from typing import Any, cast, get_args

from typer.core import TyperCommand

from kvbaton.cli.vllm_flags import MANY, RULES, SAME_AS, Outcome, outcome_of
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.settings import ModelImpl

Flags = dict[str, list[str]]  # each flag's values
# Their keys matter, and may be given one by one as --flag.key.
_BY_KEY = {"--structured-outputs-config", "--speculative-config", "-sc"}
_REPEATED = {"--api-key", "--lora-modules", *_BY_KEY}  # those with a rule that may be given several times
_MODEL_FLAGS = "--model", "--revision", "--model-impl"
# Flags for names and secrets. A value that YAML takes for a number, such as 0123 or 1.10, stays as written.
_NAMES = re.compile("-(model|tokenizer|name|names|alias|revision|key|token|dir|template)$")


class Refusals(list[KvbatonError]):
    """The flags after a refused one are still read, since they may name the model."""

    @contextmanager
    def collected(self) -> Iterator[None]:
        try:
            yield
        except KvbatonError as error:
            self.append(error)


class ServeCommand(TyperCommand):
    """An unsupported model is reported before any flag, since correcting the flags would not help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args:
            return super().parse_args(ctx, args)
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        switches = {flag for o in options if o.is_flag for flag in (*o.opts, *o.secondary_opts)}
        own = {flag: MANY if o.multiple else 1 for o in options for flag in o.opts}
        own |= dict.fromkeys(switches, 0)
        outcome = translate(args, own, refusals := Refusals())
        os.environ.update(outcome.variables)
        if refusals:
            _refuse_an_unsupported_model(*(outcome.flags.get(flag, [None])[0] for flag in _MODEL_FLAGS))
            raise refusals[0]
        if outcome.needs_quantized_model:
            _refuse_a_plain_model(outcome.flags)
        print(outcome.note, end="", file=sys.stderr, flush=True)
        model = outcome.flags.pop("--model", [])
        words = [flag for flag in outcome.flags if flag in switches]
        words += [f"{flag}={value}" for flag, values in outcome.flags.items() for value in values]
        return super().parse_args(ctx, [*words, "--", *model])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KvbatonError as error:
            if error.code is Code.INVALID_ARGUMENT:
                _refuse_an_unsupported_model(
                    ctx.params["model"], ctx.params["revision"], ctx.params["model_impl"]
                )
            raise


def translate(arguments: list[str], own: Mapping[str, int], refusals: Refusals) -> Outcome:
    """`own` has kvbaton's flags: 0 for one without a value, and MANY for one that may be repeated."""
    max_values = {flag: min(count, 1) for flag, count in own.items()}
    max_values |= dict.fromkeys(["--model", "--config", *SAME_AS], 1)
    max_values |= {flag: rule.max_values for flag, rule in RULES.items()}
    repeated = _REPEATED | {flag for flag, count in own.items() if count == MANY}
    given, open_lists = _read_arguments(arguments, max_values, repeated, refusals)
    config, from_file = given.pop("--config", None), Flags()
    with refusals.collected():
        for entry in _config_entries(path := Path(config[0])) if config else ():
            with refusals.collected():
                _add_config_entry(from_file, path, entry, max_values, repeated)
    if open_lists and not refusals and "--model" not in from_file | given:  # as in `--api-key KEY MODEL`
        if len(open_lists) > 1:
            raise KvbatonError("It is not clear which word is the model. Put it first, after `serve`.")
        ((flag, index),) = open_lists
        given["--model"] = [given[flag].pop(index)]

    flags, notes, variables, merged = Flags(), "", dict[str, str](), from_file | given
    needs_quantized_model = False
    for flag in [*(flag for flag in from_file if flag not in given), *given]:  # so the command line wins
        outcome = Outcome()
        with refusals.collected():
            outcome = outcome_of(flag, merged)
        for name, values in outcome.flags.items():
            flags[name] = flags.pop(name, []) * (name in repeated) + values
        notes += f"kvbaton: {flag} {outcome.note}.\n" * bool(outcome.note)
        variables |= outcome.variables
        needs_quantized_model |= outcome.needs_quantized_model
    return Outcome(flags, notes, variables, needs_quantized_model)


def _read_arguments(
    arguments: list[str], max_values: Mapping[str, int], repeated: set[str], refusals: Refusals
) -> tuple[Flags, list[tuple[str, int]]]:
    """Also returns the flag and the index of each value that could be the model instead."""
    flags, words, open_lists = Flags(), list(arguments), []
    while words:
        if (word := words.pop(0)) == "--" or not word.startswith("-"):
            models = [words.pop(0) for _ in range(len(words))] if word == "--" else [word]
            flags["--model"] = flags.get("--model", []) + models
            continue
        try:
            flag, values = _take_flag(word, words, max_values)
        except KvbatonError as error:
            refusals.append(error)
            # Its values may be secrets, and must not be looked up on the hub as the model.
            words = list(dropwhile(lambda each: not each.startswith("-"), words))
            continue
        flags[flag] = flags.pop(flag, []) * (flag in repeated) + values
        open_lists += [(flag, len(flags[flag]) - 1)] * (len(values) > 1)
    return flags, open_lists


def _take_flag(word: str, words: list[str], max_values: Mapping[str, int]) -> tuple[str, list[str]]:
    """The flag that `word` names, and its values, which it removes from the words that follow."""
    name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
    flag = _known(name, max_values)
    if flag == "--hf-token" and not equals and (not words or words[0].startswith("-")):
        equals, value = "=", "true"  # the only flag whose value is optional
    values = [value] if equals else [words.pop(0)] if words and max_values[flag] else []
    if bool(values) != bool(max_values[flag]) and not (equals and flag in RULES):
        raise KvbatonError(f"{flag} {'needs a' if max_values[flag] else 'takes no'} value.")
    if not max_values[flag]:
        outcome_of(flag, {flag: values})  # raises for a flag that is refused whatever follows it
    while not equals and words and len(values) < max_values[flag] and not words[0].startswith("-"):
        values.append(words.pop(0))
    if flag in _BY_KEY and "." in name:
        values = [_as_json_object(name.partition(".")[2], values[0])]
    return flag, values


def _as_json_object(key: str, value: str) -> str:
    """As in vLLM, the value of --flag.key is JSON if it can be, and else text."""
    try:
        return json.dumps({key: json.loads(value)})
    except ValueError:
        return json.dumps({key: {"False": False, "None": None}.get(value, value)})


def _add_config_entry(
    flags: Flags, path: Path, entry: tuple[str, Any, Any], max_values: Mapping[str, int], repeated: set[str]
) -> None:
    """The file maps each flag's name to its value. As in vLLM, it is YAML 1.1, in which `off` is false."""
    name, value, text = entry
    flag = _known(f"--{name.lstrip('-')}", max_values, f"--config {path}: ")
    if flag in _BY_KEY and "." in name:
        flags[flag] = [*flags.get(flag, []), json.dumps({name.partition(".")[2]: value}, default=str)]
    elif value in (None, "", []):
        return
    elif not max_values[flag]:
        if (word := str(value).lower()) in ("false", "no", "off", "0"):
            flags |= {opposite: []} if (opposite := f"--no-{flag[2:]}") in max_values else {}
        elif word in ("true", "yes", "on", "1") or flag in RULES:
            flags[flag] = []
        else:
            raise KvbatonError(f"--config {path}: {name} must be true or false.")
    elif isinstance(value, bool):  # as in vLLM, false leaves the flag out
        if flag != "--hf-token" and (value or _NAMES.search(flag)):
            raise KvbatonError(f"--config {path}: {name} needs a value. If that is {text}, put it in quotes.")
    else:
        given = text if _NAMES.search(flag) else value
        items = given if isinstance(given, list) else [given]
        takes_any = flag in repeated or (flag in RULES and RULES[flag].ignores_values)
        if len(items) > max_values[flag] and not takes_any:
            raise KvbatonError(f"--config {path}: {name} takes one value, not a list.")
        flags[flag] = [json.dumps(i, default=str) if isinstance(i, dict) else str(i) for i in items]


def _config_entries(path: Path) -> list[tuple[str, Any, Any]]:
    """Each name, its value, and its value with every scalar as it was written."""
    import yaml

    try:
        source = path.expanduser().read_bytes()
        config, texts = yaml.safe_load(source) or {}, yaml.load(source, yaml.BaseLoader) or {}
        json.dumps(config, default=str)  # raises for a value that contains itself
    except (OSError, yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise KvbatonError(f"--config {path} cannot be read: {' '.join(str(error).split())}.") from None
    if not isinstance(config, dict):
        raise KvbatonError(f"--config {path} must have lines of the form `max-model-len: 4096`.")
    if isinstance(config.get("model"), dict):
        raise KvbatonError(
            f"--config {path} has a section as its model, as a recipe of vLLM does. Give its model_id as the "
            "model, and its base_args as flags."
        )
    return [(str(name), value, texts.get(name, value)) for name, value in config.items()]


def _refuse_an_unsupported_model(model: str | None, revision: str | None, impl: str | None) -> None:
    from kvbaton.common.model.files import refuse_if_unsupported

    impl = impl or os.environ.get("KVBATON_MODEL_IMPL")
    known = next((each for each in get_args(ModelImpl) if each == impl), "auto")
    if model := model or os.environ.get("KVBATON_MODEL"):
        refuse_if_unsupported(
            model, revision or os.environ.get("KVBATON_REVISION") or None, cast(ModelImpl, known)
        )


def _refuse_a_plain_model(flags: Flags) -> None:
    from kvbaton.common.model.files import ModelFiles  # only now, since the hub's library reads its variables

    try:
        files = ModelFiles.open(flags["--model"][0], flags.get("--revision", [None])[0])
    except (KeyError, KvbatonError):  # `serve` says what is wrong with the model
        return
    if not files.config.stored_format:
        raise KvbatonError(
            "vLLM's --quantization fp8 or mxfp4 is not supported for a checkpoint that is not quantized. "
            "Give --quantization int8, or serve an FP8 or MXFP4 checkpoint."
        )


def _known(name: str, max_values: Mapping[str, int], where: str = "") -> str:
    """vLLM also takes underscores, and --flag.key for one key of a flag's JSON."""
    flag, dot, _ = name.replace("_", "-").partition(".")
    if flag not in max_values:
        close = get_close_matches(flag, max_values, 1, 0.85)
        hint = f"Did you mean {close[0]}?" if close else "Leave it out, or see `kvbaton serve --help`."
        raise KvbatonError(f"{where}No such option: {excerpt(name)}. {hint}")
    if dot and flag == "--default-chat-template-kwargs":
        raise KvbatonError(f"{where}Give {flag} as one JSON object, not as {excerpt(name)}.")
    return flag
