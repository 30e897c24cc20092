"""These are the types of a recipe's values, which take the spellings that people use."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field
from pydantic_core import PydanticCustomError


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _ungrouped(value: Any) -> Any:
    """131,072 is 131072. Other commas stay, to be refused: 1,5 may be a decimal."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+", value.strip()):
        return re.sub(r"\D", "", value)
    return _not_a_flag(value)


def _whole_size(value: Any) -> Any:
    """pydantic would read the start of any text, and take "1,024 GiB" for 1 byte."""
    if not isinstance(value, str):
        return _not_a_flag(value)
    match = re.fullmatch(r"\s*([\d.,_\s]*\d)\s*([A-Za-z]*)\s*", value)
    number = _ungrouped(match[1]).replace("_", "") if match else ""
    if not (match and re.fullmatch(r"\d*\.?\d+", number)):
        raise PydanticCustomError("byte_size", "not a size")
    unit = match[2]
    # In a size, M and G alone mean what they do to Slurm and Docker, and Gi what it does to Kubernetes.
    return number + (f"{unit[0]}iB" if re.fullmatch("[KMGT]i?", unit, re.IGNORECASE) else unit)


def comma_separated(value: Any) -> Any:
    """Reads 47,46 as a list, which is how vLLM and SGLang take one. An empty list is an absent one."""
    if isinstance(value, str | int):
        return str(value).replace(",", " ").split() or None
    return value or None


@dataclass(frozen=True)
class Placeholder:
    """This validator reads one number, such as -1, as None."""

    number: int

    def __call__(self, value: Any) -> Any:
        return None if str(value).strip() == str(self.number) else value


def derived_if(placeholder: int) -> BeforeValidator:
    """Returns the validator for a key at which TensorRT-LLM writes a number to mean "work it out"."""
    return BeforeValidator(Placeholder(placeholder))


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


@dataclass(eq=False)
class Spelling:
    """This validator reads a name in any case, and replaces an alias with the name that it stands for."""

    aliases: dict[str, str]

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name = value.strip().lower()
        return self.aliases.get(name, name)


def spelled(**aliases: str) -> BeforeValidator:
    """Returns the validator for a choice of names, which may be given in any case or by one of `aliases`."""
    return BeforeValidator(Spelling(aliases))


Whole = Annotated[int, BeforeValidator(_ungrouped)]
Count = Annotated[Whole, Field(ge=1, le=2**31 - 1)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(ge=0, le=2**60)]
Text = Annotated[str, BeforeValidator(_as_text)]
