"""A scripted model for Inspect. It imports nothing of agent-run, so that the entry point has to."""

from inspect_ai.model import ModelOutput, ModelUsage, get_model


def scripted(command):
    """Runs the command, then answers with what it was shown."""

    def respond(messages, *_):
        if (last := messages[-1]).role == "tool":
            output = ModelOutput.from_content("mockllm", last.error.message if last.error else last.text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": command})
        output.usage = ModelUsage()  # or Inspect downloads a tokenizer to count
        return output

    return get_model("mockllm/model", custom_outputs=respond, memoize=False)
