"""A scripted model on loopback, and a proxy that stands for the rest of the world."""

import json
import re

from cli_agents.wire_formats import BY_PATH_ENDING, Call
from support.servers import Web

TASK = re.compile(r"task-[a-z]+")


class ScriptedModel(Web):
    """`server.script` has the replies for each task. The user names a task, and each tool result advances it.

    `server.conversations` gets the turns of each request.
    """

    def reply(self):
        path = self.path.partition("?")[0]
        api = next((api for ending, api in BY_PATH_ENDING.items() if path.endswith(ending)), None)
        if api is None:
            return self.send({"error": {"message": "not scripted"}}, 404)
        asked = json.loads(self.body)
        turns = list(api.turns(asked))
        self.server.conversations.append(turns)
        reply = self.next_reply(turns)
        # Agents also ask for titles and the like, and offer no tools then.
        if isinstance(reply, Call) and f'"{reply.name}"'.encode() not in self.body:
            reply = "A title"
        if b'"complexity_score"' in self.body:  # Gemini CLI asks this to choose a model
            reply = '{"complexity_reasoning": "A small task", "complexity_score": 1}'
        if asked.get("stream") or path.endswith(":streamGenerateContent"):
            self.send("".join(api.events(asked, reply)).encode(), **{"Content-Type": "text/event-stream"})
        else:
            self.send(api.whole(asked, reply))

    def next_reply(self, turns):
        replies, step = ["Nothing to do"], 0
        for turn in turns:
            if turn.role == "tool":
                step += 1
            elif turn.role == "user" and (tasks := TASK.findall(turn.text)):
                replies, step = self.server.script[tasks[-1]], 0
        return replies[min(step, len(replies) - 1)]


class World(Web):
    """Given to the launcher as HTTPS_PROXY. It notes each host that is asked for, and calls none."""

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers, b""))
        self.send(b"", 502)
