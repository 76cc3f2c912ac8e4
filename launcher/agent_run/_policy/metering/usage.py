"""The providers' reports of usage, in one form."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

MAX_MODEL_NAME = 200
_MAX_COUNT = 10**12
_IMAGE_TOOLS_MODEL = "gpt-image-1"  # a response does not say which one drew, and this is the dearest
_MODALITIES = ("audio", "image", "video")
# Gemini's two APIs have the same figures under different names.
_GEMINI_NAMES = (
    "promptTokenCount toolUsePromptTokenCount cachedContentTokenCount candidatesTokenCount "
    "thoughtsTokenCount totalTokenCount promptTokensDetails cacheTokensDetails candidatesTokensDetails "
    "tokenCount",
    "total_input_tokens total_tool_use_tokens total_cached_tokens total_output_tokens total_thought_tokens "
    "total_tokens input_tokens_by_modality cached_tokens_by_modality output_tokens_by_modality tokens",
)


class Usage(Struct, frozen=True):
    """What one model did. The counts have the price table's names, and the input includes the cache's."""

    model: str
    counts: Mapping[str, float]
    terms: Mapping[str, str] = {}  # what selects a price, such as the service tier
    cost: float | None = None  # in dollars, where the provider says
    calls: int = 1  # the counts are the sum of so many

    def count(self, name: str) -> float:
        return self.counts.get(name, 0)

    @property
    def tokens(self) -> float:
        return self.count("input_tokens") + self.count("output_tokens")


def reported(fields: Mapping[str, Any], model: str) -> list[Usage]:
    """From the fields of a reply that bear on its cost. A report of nothing but zeros is no report."""
    usage = table(fields.get("usage") or fields.get("usageMetadata"))
    tier = fields.get("service_tier") or usage.get("service_tier") or usage.get("serviceTier")
    said = {"service_tier": tier, "speed": usage.get("speed")}
    terms = {name: value.lower() for name, value in said.items() if isinstance(value, str)}
    if "usageMetadata" in fields or "total_input_tokens" in usage:
        counts = _gemini(usage, _GEMINI_NAMES["usageMetadata" not in fields])
    else:
        counts = _counts(usage | table(usage.get("deferred_tools_details")))
    tools = table(fields.get("tool_usage"))
    counts["web_searches"] = max(
        number(tools.get("web_search"), "num_requests"),
        number(usage.get("server_tool_use") or usage.get("server_tool_use_details"), "web_search_requests"),
        sum(number(tool, "count") for tool in items(usage.get("grounding_tool_count"))),
        fields.get("web_searches", 0),
    )
    found = [Usage(model, counts, terms, _cost(usage))]
    steps = [
        Usage(name_in(step) or model, _counts(table(step)), terms) for step in items(usage.get("iterations"))
    ]
    # The top level leaves out compactions, advisors and the models that declined.
    if sum(step.tokens for step in steps) >= found[0].tokens > 0:
        found = [*steps, Usage(model, {"web_searches": counts["web_searches"]}, terms, found[0].cost)]
    elif steps:
        kinds = (table(step).get("type") for step in usage["iterations"])
        found += [step for step, kind in zip(steps, kinds, strict=True) if kind != "message"]
    if svg := table(fields.get("svg_usage")):
        found.append(Usage(name_in(svg) or model, _counts(svg)))
    if image := table(tools.get("image_gen")):
        found.append(Usage(_IMAGE_TOOLS_MODEL, _counts(image)))
    return [part for part in found if part.cost or any(part.counts.values())]


def table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def name_in(holder: object) -> str:
    name = table(holder).get("model")
    return name[:MAX_MODEL_NAME] if isinstance(name, str) else ""


def number(holder: object, *names: str) -> float:
    """The largest of these fields."""
    largest: float = 0
    if isinstance(holder, dict):
        for name in names:
            if type(value := holder.get(name)) in (int, float) and value > largest:  # type: ignore[operator]
                largest = min(value, _MAX_COUNT)  # type: ignore[type-var, assignment]
    return largest


def _counts(usage: Mapping[str, Any]) -> dict[str, float]:
    """OpenAI counts the cache's tokens among the input, and Anthropic beside it. A gateway may do both."""
    inputs = (
        usage.get("prompt_tokens_details")
        or usage.get("input_tokens_details")
        or usage.get("input_token_details")
    )
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    read_beside, written_beside = (number(usage, f"cache_{use}_input_tokens") for use in ("read", "creation"))
    read_among = number(inputs, "cached_tokens") or number(usage, "prompt_cache_hit_tokens", "cached_tokens")
    read = max(read_beside, read_among)
    written = max(written_beside, number(inputs, "cache_write_tokens", "cache_creation_tokens"))
    given = number(usage, "input_tokens", "prompt_tokens")
    made, total = number(usage, "output_tokens", "completion_tokens"), number(usage, "total_tokens")
    is_among = "prompt_tokens" in usage or inputs or not (read_beside or written_beside)
    if not is_among or read + written > given:
        given += read_beside + written_beside
    if not (given or made):
        given = total
    read = min(read, given)
    counts = {
        "input_tokens": given,
        "output_tokens": max(made, total - given),  # some leave the reasoning out of the output
        "cache_read_tokens": read,
        "cache_write_tokens": min(written, given - read),
        "cache_write_1h_tokens": number(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
        "output_reasoning_tokens": number(outputs, "reasoning_tokens"),
        "audio_seconds": number(usage, "seconds"),
        "input_audio_seconds": number(usage, "seconds"),
        "rerank_searches": number(usage, "search_units"),
    }
    for modality in _MODALITIES if inputs or outputs else ():
        counts[f"input_{modality}_tokens"] = number(inputs, f"{modality}_tokens")
        counts[f"output_{modality}_tokens"] = number(outputs, f"{modality}_tokens")
    return counts


def _gemini(usage: Mapping[str, Any], names: str) -> dict[str, float]:
    """Thoughts are paid for as output, and what its own tools fetched as input."""
    prompt, fetched, cached, answer, thoughts, total, *by_modality, count = names.split()
    given = number(usage, prompt) + number(usage, fetched)
    made = number(usage, answer) + number(usage, thoughts)
    if not (given or made):  # as when a cache is made
        given = number(usage, total)
    counts = {
        "input_tokens": given,
        "output_tokens": max(made, number(usage, total) - given),
        "cache_read_tokens": min(given, number(usage, cached)),
    }
    for name, unit in zip(
        by_modality, ("input_{}_tokens", "cache_{}_read_tokens", "output_{}_tokens"), strict=True
    ):
        for share in items(usage.get(name)):
            if (modality := str(table(share).get("modality")).lower()) in _MODALITIES:
                counts[unit.format(modality)] = number(share, count)
    return counts


def _cost(usage: Mapping[str, Any]) -> float | None:
    """OpenRouter's. With a key of the user's own, it is only a fee, and the maker bills the rest."""
    if type(usage.get("cost")) not in (int, float):
        return None
    elsewhere = number(usage.get("cost_details"), "upstream_inference_cost") if usage.get("is_byok") else 0
    return number(usage, "cost") + elsewhere
