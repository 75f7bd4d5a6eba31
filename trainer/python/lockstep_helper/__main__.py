"""Answers the trainer's calls, which come as lines of JSON on descriptor 3.

The reply is a line of JSON too. Before it, a function may send lines that start with a plus sign.
"""

import functools
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.dont_write_bytecode = True
sys.path[0] = str(Path(__file__).resolve().parents[1])

from lockstep_helper import convert, rewards, tokenizer  # noqa: E402
from lockstep_helper.files import BadInput  # noqa: E402

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


# A process that a reward spawns imports this file too, and has no such socket.
@functools.cache
def channel() -> socket.socket:
    return socket.socket(fileno=3)


def send(line: str) -> None:
    channel().sendall(line.encode(errors="replace") + b"\n")


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tokenize_file": functools.partial(convert.tokenize_file, lambda line: send("+" + line)),
    "tokenize_row": convert.tokenize_row,
    "decode": tokenizer.decode,
    "load_reward": rewards.check,
    "reward": rewards.call,
}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": FUNCTIONS[request["function"]](**request["arguments"])}
    except BadInput as fault:
        return {"bad_input": str(fault)}
    except ImportError as error:
        return {
            "bad_input": f"{error}. Install it for {sys.executable}, or set LOCKSTEP_PYTHON to "
            "another Python."
        }
    except BaseException:
        return {"failure": traceback.format_exc(limit=-3).rstrip()}


def handle_stops(handler: Any) -> None:
    for number in STOPS:
        signal.signal(number, handler)


def main() -> None:
    # A scheduler signals every process, and the trainer still needs this one to finish its step.
    handle_stops(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_stops(signal.SIG_DFL))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # The keeper has held them back while Python started.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    channel().set_inheritable(False)
    for line in channel().makefile("rb"):
        reply = json.dumps(answer(json.loads(line)), ensure_ascii=False)
        sys.stdout.flush()
        send(reply)


if __name__ == "__main__":
    main()
