"""This module holds one server's options under their main names, from command-line words or from YAML."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from kimi_launch.orchestrator.convert.notes import Notes, printable
from kimi_launch.orchestrator.convert.shell import UNKNOWN
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.document import parse
from kimi_launch.orchestrator.recipe.foreign_flags import FLAGS, NO_EQUIVALENT, Engine

_SHORT_NAMES = {
    "ac": "attention_config",
    "cc": "compilation_config",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "pcp": "prefill_context_parallel_size",
    "q": "quantization",
    "r": "node_rank",
    "sc": "speculative_config",
}
_JSON = ("speculative_config", "compilation_config", "kv_transfer_config", "kv_events_config")  # read field by field
_SWITCH = re.compile(r"(no|enable|disable|enforce|trust)_.*|.*_lb|headless|language_model_only|async_scheduling")
_LIST = re.compile(r"served_model_name|api_key|allowed_media_domains|cudagraph_capture_sizes|cuda_graph_bs.*|lora_.*")
_FLAG = re.compile(r"--?[A-Za-z]")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_MULTIPLIERS: dict[Engine, dict[str, int]] = {
    "vllm": _DECIMAL | {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40},
    "sglang": {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30},
}
_NOT_KNOWN = "only running the script would give the value"


class Options:
    """These are the options of one server. Each is taken once, so that those which nobody took can be listed."""

    def __init__(self, engine: Engine, notes: Notes) -> None:
        self.engine, self.notes = engine, notes
        self.env: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._main_names = {name: flag.names(engine)[0] for flag in FLAGS for name in flag.names(engine)}

    def read_words(self, words: Sequence[str]) -> None:
        """Reads a command's arguments. A later flag replaces an earlier one, as it does for both engines."""
        starts = [index for index, word in enumerate(words) if _FLAG.match(word)]
        positional = list(words[: starts[0]] if starts else words)
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            flag, equals, attached = words[start].partition("=")
            name, values = self._main_name(flag), [attached] * bool(equals) + list(words[start + 1 : end])
            wanted = len(values) if _LIST.fullmatch(name) else 1
            if _SWITCH.fullmatch(name) and not (values and values[0].lower() in (*_TRUE, *_FALSE)):
                wanted = 0
            taken, positional = values[:wanted], positional + values[wanted:]
            self._put(name, taken if len(taken) > 1 else next(iter(taken), True))
        model = self._main_names["model"]
        if positional and model not in self._values:
            self._values[model] = positional.pop(0)
        if unknown := [word for word in positional if UNKNOWN in word]:
            self.notes.leave_out((f"${word.partition(UNKNOWN)[2]}" for word in unknown), _NOT_KNOWN)
        if strays := len(positional) - len(unknown):
            self.notes.remark(f"words that follow no flag, or a flag's first value, are left out ({strays} of them)")

    def read_mapping(self, values: Mapping[str, Any]) -> None:
        """Reads a config file's keys, which yield to the flags that have been read."""
        flags, self._values = self._values, {}
        for name, value in values.items():
            if value is None:
                self.notes.leave_out([spelled(self._main_name(name))], "it has no value")
            else:
                self._put(self._main_name(name), value)
        self._values |= flags

    def read_env(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            if name.isupper() and name in self._main_names:
                self._values.setdefault(self._main_names[name], value)
            else:
                self.env[name] = str(value)

    def _main_name(self, flag: str) -> str:
        """Both engines take any start of a name that fits only one."""
        head, dot, fields = flag.lstrip("-").replace("-", "_").partition(".")
        head = _SHORT_NAMES.get(head, head)
        if head not in self._main_names and head not in _JSON and len(head) > 4 and not dot:
            longer = {main for name, main in self._main_names.items() if name.startswith(head) and "." not in name}
            longer |= {name for name in NO_EQUIVALENT if name.startswith(head) and head not in NO_EQUIVALENT}
            head = longer.pop() if len(longer) == 1 else head
        return self._main_names.get(head + dot + fields, head + dot + fields)

    def _put(self, name: str, value: Any) -> None:
        if name.startswith("no_") and str(value).lower() in _TRUE:
            name, value = self._main_name(name.removeprefix("no_")), False
        if name.partition(".")[0] not in _JSON and name not in ("allowed_origins",):
            self._values[name] = value
            return
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = parse(value.replace("\t", " "), spelled(name), allow_repeats=True).value
        if isinstance(value, dict):
            for field, inner in value.items():
                self._put(self._main_names.get(f"{name}.{field}", f"{name}.{field}"), inner)
        else:
            self._values[name] = value

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, name: str) -> Any:
        """Returns None if the option is absent, or if its value is unknown. The notes then say so."""
        value = self._values.pop(name, None)
        if any(UNKNOWN in str(each) for each in (value if isinstance(value, list) else [value])):
            self.notes.leave_out([spelled(name)], _NOT_KNOWN)
            return None
        return value

    def text(self, name: str) -> str | None:
        value = self.take(name)
        if value is not None and not isinstance(value, str):
            raise RecipeError(f"{spelled(name)} needs one value")
        return value

    def texts(self, name: str) -> list[str]:
        value = self.take(name)
        if isinstance(value, bool | dict):
            raise RecipeError(f"{spelled(name)} needs a value, or a list of them")
        return [] if value is None else [str(each) for each in (value if isinstance(value, list) else [value])]

    def switch(self, name: str) -> bool | None:
        if (value := self.take(name)) is None:
            return None
        if str(value).lower() not in (*_TRUE, *_FALSE):
            raise bad_value(name, value, "true or false")
        return str(value).lower() in _TRUE

    def count(self, name: str) -> int | None:
        return None if (text := self.text(name)) is None else self._whole(name, text)

    def counts(self, name: str) -> list[int]:
        return [self._whole(name, each) for text in self.texts(name) for each in re.findall(r"[^\s,\[\]]+", text)]

    def size(self, name: str) -> int:
        """Returns a parallel size, which is 1 if absent. No layout can be guessed around an unknown one."""
        if UNKNOWN in (text := str(self.peek(name))):
            variable = printable(text.partition(UNKNOWN)[2][:40])
            raise RecipeError(f"{spelled(name)} depends on ${variable}, and so does the layout; write the number there")
        if (size := self.count(name)) is not None and size < 1:
            raise bad_value(name, size, "at least 1")
        return size or 1

    def _whole(self, name: str, text: str) -> int:
        """Reads 128k and 128K as this engine does."""
        multipliers = _MULTIPLIERS[self.engine]
        match = re.fullmatch(r"(-?[0-9]{1,18}(?:\.[0-9]{1,9})?)([A-Za-z]*)", text.strip().replace("_", ""))
        if not match or match[2] not in multipliers or (number := Decimal(match[1]) * multipliers[match[2]]) % 1:
            raise bad_value(
                name, text, f"a whole number, which may end in one of {', '.join(filter(None, multipliers))}"
            )
        return int(number)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        given = [name for name in names if self._values.pop(name, None) is not None]
        self.notes.leave_out(map(spelled, given), reason)

    def names(self, start: str = "") -> list[str]:
        return [name for name in self._values if name.startswith(start)]

    def leave_out_the_rest(self) -> None:
        for name in _JSON:
            if UNKNOWN in str(self.peek(name)):
                self.leave_out([name], _NOT_KNOWN)
        for name in self.names():
            flag = spelled(f"no_{name}" if self._values.pop(name) is False else name)
            self.notes.leave_out([flag], NO_EQUIVALENT.get(name, ""))


def spelled(name: str) -> str:
    """Returns an option's name as a user types it."""
    head, dot, fields = printable(name[:100]).partition(".")
    if head[:1].isupper():  # an environment variable, or a flag such as -O3
        return head if "_" in head else f"-{head}"
    return f"--{head.replace('_', '-')}{dot}{fields}"


def bad_value(name: str, value: Any, expected: str) -> RecipeError:
    return RecipeError(f"{spelled(name)} is {reprlib.repr(value)}; it must be {expected}")
