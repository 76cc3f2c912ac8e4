"""Snippets for callers that start background commands, on any backend. They need ISOLATION to be set."""

PRELUDE = '''
def sandbox(**options):
    return agent_run.Sandbox(**{"grants": ["workspace_rw", "subprocess"], "isolation": ISOLATION} | options)

class Log(list):
    """An on_output that keeps each chunk."""
    __call__ = list.append

    def wait_for(self, text):
        until(lambda: text in b"".join(self))
'''

REPL = r"""
with sandbox(**OPTIONS) as box:
    repl = box.start(["python", "-q"], tty=True, on_output=(log := Log()), env={"TERM": "dumb"})
    log.wait_for(b">>> ")
    repl.write("answer = 6 * 7\n")
    repl.write("print('it is', answer)\n")
    log.wait_for(b"it is 42\r\n")
    repl.write("import time; print('asleep', answer); time.sleep(100)\n")
    log.wait_for(b"asleep 42")
    repl.write("\x03")
    log.wait_for(b"KeyboardInterrupt")
    repl.write("print('still', answer)\n")
    repl.close_input()
    done = repl.wait()
    assert (done.outcome, done.stderr) == ("exited", b"") and b"still 42" in done.stdout
"""

TERMINAL = r'''
os.environ |= {"COLUMNS": "7", "TERM": "dumb"}
PROGRAM = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
with open("/dev/tty", "w") as tty:
    is_foreground = os.tcgetpgrp(0) == os.getpgrp()
    print(*os.get_terminal_size(), is_foreground, os.environ["TERM"], os.getenv("COLUMNS"), file=tty)
assert os.ttyname(0) == os.ttyname(2)
signal.sigwait([signal.SIGWINCH])
print(*os.get_terminal_size())
"""
with sandbox() as box:
    program = box.start(["python", "-c", PROGRAM], tty=True, on_output=(log := Log()))
    log.wait_for(b"\n")
    program.resize(50, 132)
    assert program.wait().stdout == b"80 24 True xterm-256color None\r\n132 50\r\n", program.wait()
    assert box.start(["test", "-t", "0"]).wait().exit_code == box.exec(["test", "-t", "0"]).exit_code == 1
    sleeper = box.start(["sleep", "100"], tty=True)
    sleeper.write("\x03")
    assert sleeper.wait().exit_code == 130
'''
