"""Four providers' APIs, each as a reader of requests and a writer of replies."""

import json
import os
from typing import NamedTuple

INPUT_TOKENS, OUTPUT_TOKENS = 30, 12


class Turn(NamedTuple):
    role: str  # "user", "tool" for a call's result, or whatever else the API has
    text: str


class Call(NamedTuple):
    """A reply that uses one of the agent's tools. Any other reply is text."""

    name: str
    arguments: dict | str  # text, for a tool that takes a program


def _new_id():
    return os.urandom(8).hex()


def _named_events(events):
    return [f"event: {kind}\ndata: {json.dumps({'type': kind} | more)}\n\n" for kind, more in events]


class Messages:
    """Anthropic's."""

    def turns(self, asked):
        for message in asked["messages"]:
            content = message["content"]
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                role = "tool" if block["type"] == "tool_result" else message["role"]
                yield Turn(role, json.dumps(block))

    def whole(self, asked, reply):
        if isinstance(reply, Call):
            block = {"type": "tool_use", "id": _new_id(), "name": reply.name, "input": reply.arguments}
        else:
            block = {"type": "text", "text": reply}
        return {
            "id": _new_id(),
            "type": "message",
            "role": "assistant",
            "model": asked["model"],
            "content": [block],
            "stop_reason": "tool_use" if isinstance(reply, Call) else "end_turn",
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }

    def events(self, asked, reply):
        message = self.whole(asked, reply)
        (block,) = message["content"]
        if isinstance(reply, Call):
            block["input"] = {}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        else:
            block["text"] = ""
            delta = {"type": "text_delta", "text": reply}
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        ending = {"delta": {"stop_reason": message["stop_reason"]}, "usage": {"output_tokens": OUTPUT_TOKENS}}
        return _named_events(
            [
                (
                    "message_start",
                    {"message": message | {"content": [], "stop_reason": None, "usage": usage}},
                ),
                ("content_block_start", {"index": 0, "content_block": block}),
                ("content_block_delta", {"index": 0, "delta": delta}),
                ("content_block_stop", {"index": 0}),
                ("message_delta", ending),
                ("message_stop", {}),
            ]
        )


class Responses:
    """OpenAI's newer one."""

    def turns(self, asked):
        for item in asked["input"]:
            is_result = item.get("type", "").endswith("_call_output")
            yield Turn("tool" if is_result else item.get("role", "assistant"), json.dumps(item))

    def whole(self, asked, reply):
        if isinstance(reply, Call) and isinstance(reply.arguments, str):
            item = {"type": "custom_tool_call", "call_id": _new_id(), "name": reply.name}
            item["input"] = reply.arguments
        elif isinstance(reply, Call):
            item = {"type": "function_call", "call_id": _new_id(), "name": reply.name}
            item["arguments"] = json.dumps(reply.arguments)
        else:
            content = {"type": "output_text", "text": reply, "annotations": []}
            item = {"type": "message", "role": "assistant", "content": [content]}
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        return {
            "id": _new_id(),
            "object": "response",
            "created_at": 1,
            "status": "completed",
            "model": asked["model"],
            "output": [item | {"id": _new_id(), "status": "completed"}],
            "usage": usage | {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS},
        }

    def events(self, asked, reply):
        response = self.whole(asked, reply)
        (item,) = response["output"]
        place = {"output_index": 0, "item_id": item["id"]}
        if "input" in item:
            empty = item | {"input": ""}
            delta = ("response.custom_tool_call_input.delta", place | {"delta": item["input"]})
        elif "arguments" in item:
            empty = item | {"arguments": ""}
            delta = ("response.function_call_arguments.delta", place | {"delta": item["arguments"]})
        else:
            empty = item | {"content": []}
            delta = ("response.output_text.delta", place | {"content_index": 0, "delta": reply})
        return _named_events(
            [
                ("response.created", {"response": response | {"output": [], "usage": None}}),
                ("response.output_item.added", {"output_index": 0, "item": empty}),
                delta,
                ("response.output_item.done", {"output_index": 0, "item": item}),
                ("response.completed", {"response": response}),
            ]
        )


class ChatCompletions:
    """OpenAI's older one, which OpenRouter speaks too."""

    def turns(self, asked):
        return [Turn(message["role"], json.dumps(message)) for message in asked["messages"]]

    def whole(self, asked, reply):
        if isinstance(reply, Call):
            function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
            call = {"index": 0, "id": _new_id(), "type": "function", "function": function}
            choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
        else:
            choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        return {
            "id": _new_id(),
            "object": "chat.completion",
            "created": 1,
            "model": asked["model"],
            "choices": [choice | {"index": 0}],
            "usage": usage | {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS},
        }

    def events(self, asked, reply):
        common = self.whole(asked, reply) | {"object": "chat.completion.chunk"}
        (choice,), usage = common.pop("choices"), common.pop("usage")
        chunks = [
            {"choices": [{"index": 0, "delta": choice["message"]}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
            {"choices": [], "usage": usage},
        ]
        return [*(f"data: {json.dumps(common | chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"]


class GenerateContent:
    """Gemini's."""

    def turns(self, asked):
        for content in asked["contents"]:
            for part in content["parts"]:
                yield Turn("tool" if "functionResponse" in part else content.get("role"), json.dumps(part))

    def whole(self, asked, reply):
        if isinstance(reply, Call):
            part = {"functionCall": {"name": reply.name, "args": reply.arguments}}
        else:
            part = {"text": reply}
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
        return {
            "candidates": [
                {"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
            ],
            "usageMetadata": usage | {"totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS},
            "modelVersion": "gemini-scripted",
        }

    def events(self, asked, reply):
        return [f"data: {json.dumps(self.whole(asked, reply))}\r\n\r\n"]


BY_PATH_ENDING = {
    "/v1/messages": Messages(),
    "/v1/responses": Responses(),
    "/v1/chat/completions": ChatCompletions(),
    ":generateContent": GenerateContent(),
    ":streamGenerateContent": GenerateContent(),
}
