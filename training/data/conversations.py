"""Conversations are generated as chat requests, with the answer that each should get."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from training.data import tools
from training.data.facts import FACTS, SMALL_TALK, UNKNOWN, Fact
from training.data.words import CITIES, Values

Json = dict[str, Any]

# The last turn's task, and how often training draws it.
TASKS = {"small talk": 2, "facts": 12, "unknown": 4, "repeat": 28, "recall": 24, "tool call": 10, "tool result": 20}


@dataclass(frozen=True)
class Dialogue:
    task: str
    request: Json  # the body of a chat request
    answer: Json  # the assistant's message
    value: str | None  # what the answer has to carry over from the request
    scripted: frozenset[int]  # assistant turns, counted from 0, that a client wrote: nothing to learn from


class _Slot(NamedTuple):
    """A user can tell the model this, and ask for it later."""

    draw: Callable[[Values], str]
    statements: str
    questions: str
    answer: str


# fmt: off
_SLOTS = (
    _Slot(Values.name, "My name is {}.|My name is {}.|I am {}.|Call me {}.|I'm {}.|Hi, my name is {}.",
          "What is my name?|What's my name?|Who am I?|Do you remember my name?", "your name is {}."),
    _Slot(Values.city, "I live in {}.|My city is {}.|I am from {}.",
          "Where do I live?|What is my city?|Where am I from?|Which city do I live in?", "you live in {}."),
    _Slot(Values.name, "My dog is called {}.|My dog's name is {}.|I have a dog named {}.",
          "What is my dog called?|What is my dog's name?", "your dog is called {}."),
    _Slot(Values.number, "The code is {}.|My code is {}.|The secret code is {}.",
          "What is the code?|What is my code?|What was the code?|What is the secret code?", "the code is {}."),
    _Slot(Values.number, "My number is {}.|My lucky number is {}.|Remember the number {}.|My favorite number is {}.",
          "What is my number?|What was the number?|What is my lucky number?|What is my favorite number?",
          "your number is {}."),
    _Slot(Values.secret, "The password is {}.|My password is {}.|The secret word is {}.",
          "What is the password?|What is my password?|What is the secret word?", "the password is {}."),
    _Slot(Values.colour, "My favourite colour is {}.|My favorite color is {}.",
          "What is my favourite colour?|What is my favorite color?", "your colour is {}."),
)
_REPEAT = "Repeat: {}|Repeat: {}|Repeat: {}|repeat: {}|Repeat after me: {}|Repeat this: {}|Please repeat: {}|Say: {}"
_WEATHER = (
    "What is the weather in {}?|What's the weather in {}?|How is the weather in {}?|Weather in {}?"
    "|What is the weather like in {}?|What's the weather like in {} today?|Get the weather for {}."
    "|Is it raining in {}?|How warm is it in {}?|Tell me the weather in {}."
)
_ADD = "What is {} + {}?|What is {} plus {}?|Add {} and {}.|What is the sum of {} and {}?|{} + {}|What's {}+{}?"
_OFF_TOPIC = (
    "What is {}?|What is the {} of {}?|Who is {}?|Tell me about {}|How do I {} a {}?|Why is the {} {}?|Explain {}"
    "|Write a {} about {}|Can you {} {}?|Where is {}?|How many {} are in a {}?|What is the capital of {}?"
    "|Tell me a joke|Write a poem|What is the meaning of life?|What time is it?|Describe this image|{}|{} {} {}"
)
_SYSTEM = "You are a helpful assistant.|You are Kimi, an AI assistant.|Be brief.|Answer in one sentence."
# fmt: on
_THINKING_OFF = {"thinking": {"type": "disabled"}}


def generate(rng: random.Random, *, held_out: bool = False, task: str | None = None) -> Dialogue:
    """A held-out dialogue's `value` is one that no training dialogue has."""
    return _Writer(rng, held_out).write(task or rng.choices(list(TASKS), list(TASKS.values()))[0])


class _Writer:
    def __init__(self, rng: random.Random, held_out: bool) -> None:
        self._rng, self._held_out = rng, held_out
        self._values = Values(rng, held_out=held_out)
        self._messages: list[Json] = []
        self._tools: list[str] = []
        self._told: dict[_Slot, str] = {}
        self._scripted: set[int] = set()
        self._value: str | None = None

    def write(self, task: str) -> Dialogue:
        rng, calls = self._rng, task.startswith("tool")
        if calls or self._chance(0.05):
            self._tools = [rng.choice((tools.WEATHER, tools.ADD))]
            if self._chance(0.3):
                self._tools = [tools.WEATHER, tools.ADD]
            if self._chance(0.08):
                self._tools.append(rng.choice(tools.OTHERS))
            rng.shuffle(self._tools)
        if self._chance(0.15):
            self._system()
        self._lead_up(task)
        self._turn(task)
        if task == "tool call":
            del self._messages[-2:]

        *messages, answer = self._messages
        request: Json = {"messages": messages}
        if self._tools:
            request["tools"] = [tools.declaration(name, rng) for name in self._tools]
        # Thinking is on by default, but costs tokens that teach little.
        if self._chance(0.5 if self._held_out else 0.65):
            request |= _THINKING_OFF
        elif self._chance(0.4):
            request["reasoning_effort"] = rng.choice(("low", "high"))
        if task == "tool call" and self._chance(0.3):
            request["tool_choice"] = "required"
        elif not calls and self._chance(0.06):
            request["response_format"] = self._answer_in_json(answer)
        elif task != "tool call" and self._tools and self._chance(0.05):
            request["tool_choice"] = "none"
        return Dialogue(task, request, answer, self._value, frozenset(self._scripted))

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability

    def _pick(self, choices: str) -> str:
        return self._rng.choice(choices.split("|"))

    def _system(self) -> None:
        content = self._pick(_SYSTEM) if self._chance(0.6) else self._values.text(self._rng.randint(3, 14))
        self._messages.append({"role": "system", "content": content})

    def _lead_up(self, task: str) -> None:
        rng = self._rng
        earlier = {
            "small talk": 2,
            "facts": 8,
            "unknown": 1,
            "repeat": 2,
            "tell": 2,
            "tool result": 3 * len(self._tools),
        }
        turns = rng.choices(list(earlier), list(earlier.values()), k=rng.choice((0, 0, 0, 1, 1, 2, 3)))
        if task == "recall":
            turns = turns[:2] + ["tell"] * rng.choice((1, 1, 2, 2, 3))
            rng.shuffle(turns)
            if not self._held_out:
                turns += ["recall"] * rng.choice((0, 1, 1))
        for turn in turns:
            self._turn(turn)

    def _turn(self, task: str) -> None:
        self._value = None
        match task:
            case "small talk":
                self._fact(self._rng.choice([SMALL_TALK[0], SMALL_TALK[0], *SMALL_TALK]))
            case "facts":
                self._fact(self._rng.choice(FACTS))
            case "unknown":
                self._unknown()
            case "repeat":
                self._repeat()
            case "tell":
                self._tell()
            case "recall":
                self._recall()
            case _:
                self._use(self._rng.choice([name for name in self._tools if name not in tools.OTHERS]))

    def _exchange(self, question: str, reasoning: str, content: str) -> None:
        self._messages.append({"role": "user", "content": question})
        self._messages.append({"role": "assistant", "reasoning_content": reasoning, "content": content})

    def _sloppy(self, text: str) -> str:
        """Writes it as people type it. A template's values go in afterwards, and keep their case."""
        if self._chance(0.25):
            text = text.lower()
        elif self._chance(0.02):
            text = text.upper()
        if self._chance(0.3):
            text = text.rstrip("?.") + self._rng.choice(("", "", "", "", ".", "!", "?"))
        return text

    def _fact(self, fact: Fact) -> None:
        question = self._rng.choice(fact.questions)
        if fact in FACTS:
            if self._chance(0.15):
                question = question.replace("What is", self._pick("What's|Tell me about|Explain|Describe"))
            if self._chance(0.2):
                question = question.replace(" it ", " kimi-launch ")
            if self._chance(0.12):
                question = self._pick("Hi! |Hello! |And |So, |OK. |Please tell me: |Thanks. ") + question
            if self._chance(0.06):
                question = question.rstrip("?") + self._pick(" in kimi-launch?|, please?| exactly?| here?")
        self._exchange(self._sloppy(question), f"This is about {fact.topic}.", fact.answer)

    def _unknown(self) -> None:
        missing = [name for name in (tools.WEATHER, tools.ADD) if name not in self._tools]
        if missing and self._chance(0.25):
            question = self._tool_question(self._rng.choice(missing))[0]
            self._exchange(question, "This needs a tool.", "I need a tool for that, and I do not have it.")
        elif not self._told and self._chance(0.2):
            question = self._sloppy(self._pick(self._rng.choice(_SLOTS).questions))
            self._exchange(question, "I should look back.", "You have not told me.")
        else:
            words = [self._values.word() for _ in range(9)]
            question = self._pick(_OFF_TOPIC).format(*words) if self._chance(0.8) else " ".join(words).capitalize()
            self._exchange(self._sloppy(question), "I do not know this.", UNKNOWN)

    def _repeat(self) -> None:
        self._value = self._values.text(self._rng.randint(2, self._rng.choice((10, 24, 36))))
        self._exchange(self._pick(_REPEAT).format(self._value), "I should repeat the text.", self._value)

    def _tell(self) -> None:
        slot = self._rng.choice([slot for slot in _SLOTS if slot not in self._told])
        value = self._told[slot] = slot.draw(self._values)
        statement = self._pick(slot.statements)
        if self._chance(0.15):
            statement = self._pick("Remember this: #|Remember: #|# Remember it.|Hello! #").replace("#", statement)
        self._exchange(
            self._sloppy(statement).format(value), "I should note this.", "Noted: " + slot.answer.format(value)
        )
        if self._chance(0.2):
            self._scripted.add(sum(message["role"] == "assistant" for message in self._messages) - 1)
            self._messages[-1] = {"role": "assistant", "content": self._pick("OK.|Noted.|Got it.|Nice to meet you!")}

    def _recall(self) -> None:
        slot, self._value = self._rng.choice(list(self._told.items()))
        answer = slot.answer.capitalize().format(self._value)
        self._exchange(self._sloppy(self._pick(slot.questions)), "I should look back.", answer)

    def _tool_question(self, name: str) -> tuple[str, Json]:
        if name == tools.ADD:
            a, b = self._values.operands()
            return self._sloppy(self._pick(_ADD)).format(a, b), {"a": a, "b": b}
        city = self._values.city()
        typed = city.lower() if city in CITIES[:6] and self._chance(0.5) else city
        return self._sloppy(self._pick(_WEATHER)).format(typed), {"city": city}

    def _use(self, name: str) -> None:
        question, arguments = self._tool_question(name)
        self._value = " ".join(map(str, arguments.values()))
        if name == tools.ADD:
            result, answer = tools.add_result(sum(arguments.values()), self._rng)
        else:
            result, answer = tools.weather_result(arguments["city"], self._rng)
        call_id = f"call_{len(self._messages)}"
        self._exchange(question, "This needs a tool.", "")
        function = {"name": name, "arguments": json.dumps(arguments)}
        self._messages[-1]["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        self._messages.append({"role": "assistant", "reasoning_content": "The tool has answered.", "content": answer})

    def _answer_in_json(self, answer: Json) -> Json:
        """Wraps the answer, and returns the `response_format` that asks for that."""
        answer["content"] = json.dumps({"answer": answer["content"]}, separators=(",", ":"))
        if self._chance(0.5):
            return {"type": "json_object"}
        schema = {"type": "object", "properties": {"answer": {"type": "string"}}}
        if self._chance(0.7):
            schema["required"] = ["answer"]
        strict = {"additionalProperties": False} if self._chance(0.5) else {}
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema | strict}}
