"""Keeps a signal from failing a call that was only waiting for init.

Until init has taken a call, a signal interrupts it. If the handler lacks SA_RESTART, the program then gets
EINTR from a call that never gives it: `[ -f file ]` in dash is false when a background job has just ended.
Seccomp has no cure for that, as WAIT_KILLABLE_RECV covers only the time after. So init attaches with ptrace
to the few processes that have such a handler, sees each signal before they do, and has the kernel make the
call again. It gives way to a debugger.
"""
