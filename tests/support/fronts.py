"""Each way to give an operator's verb, behind one interface.

A front acts on the runs of its `machine`. `start` launches a detached agent there, and `act` gives a verb
for a run or an effect.
"""

import json
import subprocess
import urllib.error
import urllib.request
from typing import NamedTuple

from support.account import CODING, succeeded, wait_until
from support.ledger import noting

SWITCH, ON_A_RUN, DECISIONS = {"off", "on"}, {"stop", "kill", "pause", "unpause"}, {"approve", "deny"}
GRACE = 0.5


class Answer(NamedTuple):
    succeeded: bool
    said: str


class CommandLine:
    verbs = SWITCH | ON_A_RUN | DECISIONS | {"resume", "compensate", "resolve", "gc", "token revoke"}

    def __init__(self, machine):
        self.machine = machine

    def start(self, code, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return self.machine.detach(*CODING, f"--grace={GRACE}", *flags, *noting(code))

    def act(self, verb, *targets, reason=None):
        return _answer_of(self.machine.ctl(*verb.split(), *targets, *_reason(reason)))


def _reason(reason):
    return ("--reason", reason) if reason else ()


def _answer_of(done):
    return Answer(done.returncode == 0, done.stdout + done.stderr)


# It answers each line of its input, so that its handles last for the whole scene.
_CALLER = """
    import contextlib, io, logging
    kind, handles, loop = os.environ["KIND"], {}, asyncio.new_event_loop()

    def result_of(call):
        return loop.run_until_complete(call) if kind == "async" else call

    def execute(box, command):
        with contextlib.suppress(agent_run.Error):
            box.exec(command)

    def start(command, **options):
        if kind == "sandbox":
            handle = agent_run.Sandbox(**options).__enter__()
            threading.Thread(target=execute, args=(handle, command), daemon=True).start()
        else:
            handle = result_of((agent_run.astart if kind == "async" else agent_run.start)(command, **options))
        handles[handle.run_id] = handle
        return handle.run_id

    for line in sys.stdin:
        verb, targets, options = json.loads(line)
        if verb == "start":
            print(json.dumps(start(targets, **options)), flush=True)
            continue
        holder = handles[targets[0]] if targets else agent_run.switch
        name = f"a{verb}" if kind == "async" and not targets else verb
        logging.getLogger("agent_run").handlers = [logging.StreamHandler(said := io.StringIO())]
        try:
            result_of(getattr(holder, name)(**options))
            print(json.dumps([True, said.getvalue()]), flush=True)
        except agent_run.Error as error:
            print(json.dumps([False, str(error)]), flush=True)
"""


class Python:
    verbs, kind = SWITCH | ON_A_RUN, "run"

    def __init__(self, machine):
        self.machine = machine
        machine.environment["KIND"] = self.kind
        self._caller = machine.start_caller(_CALLER, stdin=subprocess.PIPE)

    def _ask(self, *request):
        print(json.dumps(request, default=str), file=self._caller.stdin, flush=True)
        line = self._caller.stdout.readline()
        assert line, self._caller.stderr.read()
        return json.loads(line)

    def start(self, code, **options):
        return self._ask(
            "start", noting(code), {"profile": "coding", "detach": True, "grace": GRACE} | options
        )

    def act(self, verb, *targets, reason=None):
        return Answer(*self._ask(verb, targets, {"reason": reason} if reason else {}))


class AsyncPython(Python):
    kind = "async"


class Sandbox(Python):
    """The agent is a command in the sandbox."""

    kind = "sandbox"


class _Routes:
    """A dashboard, asked as its page asks it."""

    def __init__(self, account):
        server = account.spawn("agent-ctl", "dashboard")
        url = server.stdout.readline().strip()
        assert url, server.stderr.read()
        self._base, self._secret = url.split("/#")

    def _ask(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._secret}", "Origin": self._base}
        request = urllib.request.Request(self._base + path, body and json.dumps(body).encode(), headers)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=90)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return json.load(reply)

    def hosts(self):
        return [one["host"] for one in self._ask("/api/state")["machines"] if one["status"] == "confirmed"]

    def act(self, host, verb, targets, reason):
        if verb in SWITCH:
            answer = self._ask("/api/switch", {"state": verb, "reason": reason})
        else:
            whom = {"effect": targets[0]} if verb in DECISIONS else {"runs": targets}
            answer = self._ask("/api/act", {"host": host, "action": {"verb": verb, "reason": reason} | whom})
        statuses = [machine["status"] for machine in answer.get("machines", ())]
        # Only this much of an answer reaches the person.
        problems = [text for machine in answer.get("machines", ()) for text in machine.get("problems", ())]
        return Answer(statuses == ["confirmed"], "\n".join([answer.get("error", ""), *problems]))


class Dashboard(CommandLine):
    verbs = SWITCH | ON_A_RUN | DECISIONS

    def __init__(self, machine):
        self.machine, self._routes = machine, _Routes(machine)

    def act(self, verb, *targets, reason=None):
        return self._routes.act(self._routes.hosts()[0], verb, targets, reason)


class Fleet(CommandLine):
    """The operator is at another machine. What `agent-ctl fleet` lacks goes through a dashboard there."""

    verbs = SWITCH | ON_A_RUN | DECISIONS

    def __init__(self, machine, desk, broker):
        self.machine, self._desk, self._routes = machine.join(broker.url), desk, None
        succeeded(desk.ctl("fleet", "join", broker.url, "--no-relay", "--host", desk.name))

    def act(self, verb, *targets, reason=None):
        if verb in ("off", "on", "stop"):
            return _answer_of(self._desk.ctl("fleet", verb, *targets, *_reason(reason)))
        self._routes = self._routes or _Routes(self._desk)
        wait_until(lambda: self.machine.name in self._routes.hosts())
        return self._routes.act(self.machine.name, verb, targets, reason)
