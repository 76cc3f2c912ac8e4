"""The providers' reports of usage, in one form."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

MAX_MODEL_NAME = 200
_MAX_COUNT = 10**12
_IMAGE_TOOLS_MODEL = "gpt-image-1"  # a response does not say which one drew, and this is the dearest
_EXTRAS = frozenset((
    "tool_usage", "svg_usage", "web_searches", "server_tool_use", "server_tool_use_details",
    "grounding_tool_count", "iterations",
))  # fmt: skip
_MODALITIES = ("audio", "image", "video")
_SHARES = tuple(f"{modality}_tokens" for modality in _MODALITIES)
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
    found = [Usage(model, counts, terms, _cost(usage))]
    if not (_EXTRAS.isdisjoint(usage) and _EXTRAS.isdisjoint(fields)):
        found = _with_extras(found[0], fields, usage)
    return [part for part in found if part.cost or any(part.counts.values())]


def _with_extras(main: Usage, fields: Mapping[str, Any], usage: Mapping[str, Any]) -> list[Usage]:
    """What the provider's own tools and further models did for the call."""
    model, terms, tools = main.model, main.terms, table(fields.get("tool_usage"))
    searches = max(
        number(tools.get("web_search"), "num_requests"),
        number(usage.get("server_tool_use") or usage.get("server_tool_use_details"), "web_search_requests"),
        sum(number(tool, "count") for tool in items(usage.get("grounding_tool_count"))),
        fields.get("web_searches", 0),
    )
    found = [Usage(model, {**main.counts, "web_searches": searches}, terms, main.cost)]
    steps = [
        Usage(name_in(step) or model, _counts(table(step)), terms) for step in items(usage.get("iterations"))
    ]
    # The top level leaves out compactions, advisors and the models that declined.
    if sum(step.tokens for step in steps) >= found[0].tokens > 0:
        found = [*steps, Usage(model, {"web_searches": searches}, terms, found[0].cost)]
    elif steps:
        kinds = (table(step).get("type") for step in usage["iterations"])
        found += [step for step, kind in zip(steps, kinds, strict=True) if kind != "message"]
    if svg := table(fields.get("svg_usage")):
        found.append(Usage(name_in(svg) or model, _counts(svg)))
    if image := table(tools.get("image_gen")):
        found.append(Usage(_IMAGE_TOOLS_MODEL, _counts(image)))
    return found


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


def _numbers(holder: object) -> dict[str, float]:
    found = table(holder).items()
    return {name: min(n, _MAX_COUNT) for name, n in found if type(n) in (int, float) and n > 0}


def _counts(usage: Mapping[str, Any]) -> dict[str, float]:
    """OpenAI counts the cache's tokens among the input, and Anthropic beside it. A gateway may do both."""
    details = (
        usage.get("prompt_tokens_details")
        or usage.get("input_tokens_details")
        or usage.get("input_token_details")
    )
    top, inputs = _numbers(usage), _numbers(details)
    outputs = _numbers(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    read, written = top.get("cache_read_input_tokens", 0), top.get("cache_creation_input_tokens", 0)
    beside = read + written
    read = (
        read
        or inputs.get("cached_tokens")
        or top.get("prompt_cache_hit_tokens")
        or top.get("cached_tokens", 0)
    )
    written = written or inputs.get("cache_write_tokens", 0)
    given = max(top.get("input_tokens", 0), top.get("prompt_tokens", 0))
    made, total = (
        max(top.get("output_tokens", 0), top.get("completion_tokens", 0)),
        top.get("total_tokens", 0),
    )
    if not ("prompt_tokens" in usage or details) or read + written > given:
        given += beside
    if not (given or made):
        given = total
    read = min(read, given)
    counts = {
        "input_tokens": given,
        "output_tokens": max(made, total - given),  # some leave the reasoning out of the output
        "cache_read_tokens": read,
        "cache_write_tokens": min(written, given - read),
        "cache_write_1h_tokens": number(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
        "rerank_searches": top.get("search_units", 0),
    }
    if "seconds" in top:
        counts["audio_seconds"] = counts["input_audio_seconds"] = top["seconds"]
    for name in inputs.keys() & _SHARES:
        counts[f"input_{name}"] = inputs[name]
    for name in outputs.keys() & (*_SHARES, "reasoning_tokens"):
        counts[f"output_{name}"] = outputs[name]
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
            modality = table(share).get("modality")
            if isinstance(modality, str) and modality.lower() in _MODALITIES:
                counts[unit.format(modality.lower())] = number(share, count)
    return counts


def _cost(usage: Mapping[str, Any]) -> float | None:
    """OpenRouter's. With a key of the user's own, it is only a fee, and the maker bills the rest."""
    if type(usage.get("cost")) not in (int, float):
        return None
    elsewhere = number(usage.get("cost_details"), "upstream_inference_cost") if usage.get("is_byok") else 0
    return number(usage, "cost") + elsewhere
