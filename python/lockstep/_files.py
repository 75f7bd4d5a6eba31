"""Makes it safe for all ranks to save the same file, and to make the same folder, at once.

None of this is collective, so a script that leaves such work to rank 0 is right too.
"""

import functools
import os
import shutil
import tempfile
import time
from typing import Any

import torch

from ._group import group


def let_all_ranks_write() -> None:
    # The clock of a file's times may lag behind this one by a tick.
    started = time.time() - 0.01
    group.barrier()
    stock_save, stock_mkdir = torch.save, os.mkdir
    seen: set[str] = set()

    @functools.wraps(stock_save)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        path = os.path.realpath(f) if isinstance(f, str | os.PathLike) else ""
        # An empty file may be a temporary one, which the script is going to read through a handle.
        is_special = os.path.exists(path) and not (os.path.isfile(path) and os.path.getsize(path))
        if is_special or not os.access(os.path.dirname(path), os.W_OK):
            return stock_save(obj, f, *args, **kwargs)
        # The file has its own name in there, since torch.save writes that name into it.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=os.path.dirname(path)) as folder:
            draft = os.path.join(folder, os.path.basename(path))
            stock_save(obj, draft, *args, **kwargs)
            if os.path.exists(path):
                shutil.copymode(path, draft)
            os.replace(draft, path)

    # After `if not os.path.exists(path):`, another rank may have been quicker.
    @functools.wraps(stock_mkdir)
    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        name = os.path.abspath(os.fsdecode(path))
        try:
            stock_mkdir(path, mode, dir_fd=dir_fd)
        except FileExistsError:
            is_new = dir_fd is None and os.path.isdir(name) and os.stat(name).st_ctime >= started
            if not is_new or name in seen:
                raise
        seen.add(name)

    torch.save = save
    os.mkdir = mkdir
