"""The process that runs a user's files. It reports in lines of JSON, on a pipe of its own."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
from typing import Any, NoReturn

from tensorproof.conformance.verification.command.request import BadRequest, Request
from tensorproof.conformance.verification.command.sessions import kill_session

# On this it writes where it is, even if a kernel holds the interpreter's lock.
SHOW_STACK = signal.SIGUSR2


def main(request: dict[str, Any], channel: int, trace: int, lifeline: int) -> NoReturn:
    if os.fork() == 0:
        _outlive(lifeline)
    os.close(lifeline)
    for descriptor in (channel, trace):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(trace)
    faulthandler.register(SHOW_STACK, trace, all_threads=False)
    stream, flush_c_streams, worker = os.fdopen(channel, "w"), ctypes.CDLL(None).fflush, os.getpid()

    def send(**message: object) -> None:
        if os.getpid() != worker:  # A kernel's forked child has returned into our code.
            os._exit(0)
        flush_c_streams(None)
        print(json.dumps(message), file=stream, flush=True)

    try:
        from tensorproof.conformance.verification.command.judging import Judge

        try:
            last: dict[str, object] = {"result": Judge(Request(**request), send).run()}
        except BadRequest as error:
            last = {"usage": str(error)}
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    send(**last)
    os._exit(0)  # A kernel's threads and exit handlers have no say in its verdict.


def _outlive(lifeline: int) -> NoReturn:
    """Only the command holds the other end, so that closes when it ends, however it dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.read(lifeline, 1)
    kill_session(os.getsid(0))
    os._exit(0)
