"""nano-k3 learns these tools, as different clients would declare them and answer for them."""

import json
import random
from typing import Any

from training.data.words import COMMON

WEATHER, ADD = "get_weather", "add"
OTHERS = ("search", "get_time", "send_email", "read_file")  # declared now and then, and never called
CONDITIONS = ("sunny", "cloudy", "rainy", "windy", "foggy", "clear", "snowy", "stormy")

_DESCRIPTIONS = {
    WEATHER: ("Get the weather", "Get the current weather in a city.", "The weather in a city", "Look up the weather."),
    ADD: ("Add two numbers", "Add two numbers.", "Returns the sum of a and b.", "Add a and b"),
}
_ARGUMENTS = {WEATHER: ("city",), ADD: ("a", "b")}
_ARGUMENT_DESCRIPTIONS = ("The name of the city", "City name, e.g. Paris", "A number", "The first number")


def declaration(name: str, rng: random.Random) -> dict[str, Any]:
    def described(chance: float, usual: tuple[str, ...]) -> dict[str, str]:
        if rng.random() >= chance:
            return {}
        if usual and rng.random() < 0.6:
            return {"description": rng.choice(usual)}
        return {"description": " ".join(rng.choices(COMMON, k=rng.randint(1, 10))).capitalize()}

    kind = rng.choice(("number", "integer")) if name == ADD else "string"
    keys = _ARGUMENTS.get(name) or (rng.choice(("query", "path", "text", "city")),)
    properties = {key: {"type": kind} | described(0.15, _ARGUMENT_DESCRIPTIONS) for key in keys}
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    function = {"name": name, "parameters": parameters} | described(0.7, _DESCRIPTIONS.get(name, ()))
    if rng.random() < 0.6:
        parameters["required"] = list(keys)
    if rng.random() < 0.12:
        parameters["additionalProperties"] = False
    if rng.random() < 0.1:
        function["strict"] = True  # type: ignore[assignment]
    return {"type": "function", "function": function}


def weather_result(city: str, rng: random.Random) -> tuple[str, str]:
    """Returns the tool's result, and what the model should make of it."""
    sky, degrees = rng.choice(CONDITIONS), rng.randrange(45)
    if rng.random() < 0.08:
        return rng.choice((sky, sky.capitalize(), json.dumps({"weather": sky}))), f"It is {sky} in {city}."
    key = rng.choice(("temperature", "temperature", "temp", "temp_c", "celsius"))
    if rng.random() < 0.12:
        forms = (json.dumps({key: degrees}), f"{degrees} C", f"{degrees} degrees")
        return rng.choice(forms), f"It is {degrees} degrees in {city}."
    fields: list[tuple[str, Any]] = [(key, degrees), (rng.choice(("condition", "sky", "weather")), sky)]
    if rng.random() < 0.2:
        fields.append(("city", city))
    rng.shuffle(fields)
    plain = ("{s}, {d} C", "{d} degrees and {s}", "{d}C, {s}", "{S}, {d}°C", "{s}, {d} degrees", "{d} C and {s}")
    if rng.random() < 0.5:
        result = rng.choice(plain).format(s=sky, S=sky.capitalize(), d=degrees)
    else:
        result = json.dumps(dict(fields), separators=rng.choice(((", ", ": "), (", ", ": "), (",", ":"))))
    return result, f"It is {sky} and {degrees} degrees in {city}."


def add_result(total: int, rng: random.Random) -> tuple[str, str]:
    result = rng.choice((str(total), str(total), json.dumps({"result": total}), json.dumps({"sum": total})))
    return result, f"The sum is {total}."
