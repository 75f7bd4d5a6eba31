"""Answers the trainer's calls, which come as lines of JSON on descriptor 3."""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.dont_write_bytecode = True
sys.path[0] = str(Path(__file__).resolve().parents[1])

from lockstep_helper import convert, rewards  # noqa: E402
from lockstep_helper.files import BadInput  # noqa: E402

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tokenize_file": convert.tokenize_file,
    "tokenize_row": convert.tokenize_row,
    "decode": convert.decode,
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


def end_with_the_trainer(parent: int) -> None:
    """A reward that never returns must not outlive a trainer that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def handle_stops(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, handler)


def main() -> None:
    # A scheduler signals every process, and the trainer still needs this one to finish its step.
    handle_stops(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_stops(signal.SIG_DFL))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    threading.Thread(target=end_with_the_trainer, args=[os.getppid()], daemon=True).start()
    os.set_inheritable(3, False)
    channel = socket.socket(fileno=3)
    for line in channel.makefile("rb"):
        reply = json.dumps(answer(json.loads(line)), ensure_ascii=False)
        sys.stdout.flush()
        channel.sendall(reply.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()
