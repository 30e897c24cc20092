"""A chat completion request in the other two protocols, and their replies read as a client would."""

import json


def _parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _schema(chat):
    return chat.get("response_format", {}).get("json_schema")


def _present(**fields):
    return {name: value for name, value in fields.items() if value is not None}


def _options(chat):
    """The options that have no name of their own in a protocol go under the chat's."""
    named = {
        "messages",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "response_format",
        "reasoning_effort",
        "thinking",
    }
    return {name: value for name, value in chat.items() if name not in named}


def _effort(chat):
    thinking = chat.get("thinking", {})
    return "none" if thinking.get("type") == "disabled" else thinking.get("effort", chat.get("reasoning_effort"))


def _anthropic_blocks(content):
    for part in _parts(content):
        if part["type"] == "text":
            yield part
        else:
            media_type, data = part["image_url"]["url"].removeprefix("data:").split(";base64,")
            yield {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _anthropic_tool(tool):
    return {"input_schema" if name == "parameters" else name: value for name, value in tool["function"].items()}


def as_messages(chat):
    messages, after_result = [], False
    for message in chat["messages"]:
        role, blocks = message["role"], list(_anthropic_blocks(message.get("content")))
        if reasoning := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": reasoning, "signature": ""})
        for call in message.get("tool_calls", []):
            function = call["function"]
            arguments = json.loads(function["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments})
        for tool in message.get("tools", []):
            inline = {"type": "tool_definition", "definition": _anthropic_tool(tool)}
            blocks.append({"type": "tool_addition", "tool": inline})
        if role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
        if after_result and role in ("tool", "user"):
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": "user" if role == "tool" else role, "content": blocks})
        after_result = role == "tool"
    leads = messages[0]["role"] == "system" and not chat["messages"][0].get("tools")
    choice, effort, schema = chat.get("tool_choice", "auto"), _effort(chat), _schema(chat)
    if isinstance(choice, str):
        choice = {"type": "any" if choice == "required" else choice}
    else:
        choice = {"type": "tool", "name": choice["function"]["name"]}
    return _options(chat) | _present(
        system=messages.pop(0)["content"] if leads else None,
        messages=messages,
        tools=[_anthropic_tool(tool) for tool in chat.get("tools", [])],
        tool_choice=choice | {"disable_parallel_tool_use": not chat.get("parallel_tool_calls", True)},
        thinking={"type": "disabled" if effort == "none" else "adaptive"},
        output_config=_present(
            effort=None if effort == "none" else effort,
            format=schema and {"type": "json_schema", "schema": schema["schema"]},
        ),
    )


def _responses_parts(content, text_type="input_text"):
    return [
        part | {"type": text_type}
        if part["type"] == "text"
        else {"type": "input_image", "image_url": part["image_url"]["url"]}
        for part in _parts(content)
    ]


def _responses_tools(holder):
    return [{"type": "function", **tool["function"]} for tool in holder.get("tools", [])]


def _responses_items(message):
    role, content = message["role"], message.get("content")
    if message.get("tools"):
        yield {"type": "additional_tools", "role": "developer", "tools": _responses_tools(message)}
    elif role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": _responses_parts(content)}
    elif role != "assistant":
        yield {"role": "developer" if role == "system" else role, "content": _responses_parts(content)}
    else:
        if reasoning := message.get("reasoning_content"):
            yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
        yield {"type": "message", "role": role, "content": _responses_parts(content, "output_text")}
        for call in message.get("tool_calls", []):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def as_responses(chat):
    options, choice, schema = _options(chat), chat.get("tool_choice", "auto"), _schema(chat)
    limit = options.pop("max_tokens", None)
    return options | _present(
        input=[item for message in chat["messages"] for item in _responses_items(message)],
        max_output_tokens=limit,
        tools=_responses_tools(chat),
        tool_choice=choice if isinstance(choice, str) else {"type": "function", **choice["function"]},
        parallel_tool_calls=chat.get("parallel_tool_calls"),
        reasoning=_present(effort=_effort(chat)),
        text=schema and {"format": {"type": "json_schema", **schema}},
    )


def message_said(content):
    """Returns the reasoning, the content, and each call's name and arguments, from a message's blocks."""
    calls = [[block["name"], block["input"]] for block in content if block["type"] == "tool_use"]
    return (
        "".join(block.get("thinking", "") for block in content),
        "".join(block.get("text", "") for block in content),
        calls,
    )


def response_said(output):
    """Returns the same, from a response's items."""

    def text(kind):
        return "".join(part["text"] for item in output if item["type"] == kind for part in item["content"])

    calls = [[item["name"], json.loads(item["arguments"])] for item in output if item["type"] == "function_call"]
    return text("reasoning"), text("message"), calls
