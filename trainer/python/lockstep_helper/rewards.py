"""Calls a user's reward functions as TRL's GRPOTrainer does."""

import asyncio
import functools
import importlib.util
import inspect
import json
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from lockstep_helper.files import BadInput


@functools.cache
def load_module(file: str) -> ModuleType:
    path = Path(file)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise BadInput(f'there is no Python file "{file}". Check the path.')
    sys.path.insert(0, str(path.resolve().parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        raise BadInput(f"{file} cannot be loaded:\n{traceback.format_exc(limit=-1)}") from None
    return module


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore stays bound to its first."""
    return asyncio.new_event_loop()


def find(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    found = getattr(load_module(file), function, None)
    if not callable(found):
        raise BadInput(f'{file} has no function "{function}".')
    return found


def check(name: str) -> list[str]:
    """Returns the files of the modules that have been imported from beside the reward's own."""
    find(name)
    own = Path(name.rpartition(":")[0]).resolve()
    files = set()
    for key, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        top = own.parent / key.partition(".")[0]
        if file and (file == f"{top}.py" or Path(file).is_relative_to(top)):
            files.add(file)
    return sorted(files - {str(own)})


def open_images(paths: Any, source: str, as_list: bool) -> Any:
    from PIL import Image

    listed = paths if isinstance(paths, list) else [paths] if paths else []
    images = [Image.open(Path(source).parent / path) for path in listed]
    return images if as_list else next(iter(images), None)


def arguments_for(batch: dict[str, Any]) -> dict[str, Any]:
    """A list for each column. Where a prompt is a list of messages, so is its completion."""
    rows = [json.loads(each["row"]) for each in batch["rows"]]
    arguments: dict[str, Any] = {key: [row.get(key) for row in rows] for key in batch["columns"]}
    for key in {"image", "images"} & set(arguments):
        arguments[key] = [open_images(x, batch["source"], key == "images") for x in arguments[key]]
    arguments.pop("prompt", None)
    prompts, completions = [], []
    for row, each in zip(rows, batch["rows"], strict=True):
        prompt = row.get("prompt") or each["prompt"]
        is_chat = isinstance(prompt, list)
        prompts.append(prompt)
        completions.append(
            [{"role": "assistant", "content": each["text"]}] if is_chat else each["text"]
        )
    return arguments | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [each["ids"] for each in batch["rows"]],
        "trainer_state": SimpleNamespace(global_step=max(batch["step"] - 1, 0)),
        # TRL's hooks for its own logs.
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def call(name: str, batch: dict[str, Any]) -> list[float | None]:
    function, arguments = find(name), arguments_for(batch)
    parameters = inspect.signature(function).parameters
    if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    result = function(**arguments)
    if inspect.iscoroutine(result):
        result = event_loop().run_until_complete(result)
    try:
        scores = [math.nan if score is None else float(score) for score in result]
    except (TypeError, ValueError):
        scores = []
    if len(scores) != len(batch["rows"]) or any(map(math.isinf, scores)):
        raise BadInput(
            f"it returned {result!r:.200}. Return a list with a finite number or None for each of "
            f"the {len(batch['rows'])} completions."
        )
    return [None if math.isnan(score) else score for score in scores]
