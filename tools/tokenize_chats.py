"""Writes the token ids that the trainer would make of chats, for a machine that has no Python.

The rows become pairs for dpo if the first has "chosen", and otherwise rows for sft.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "trainer/python"))

from lockstep_helper.convert import Converter, write_ids  # noqa: E402
from lockstep_helper.files import BadInput, read_rows  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or name")
    parser.add_argument("chats", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--ignore-columns", nargs="*", default=[], metavar="NAME")
    arguments = parser.parse_args()
    try:
        _, first = next(read_rows(arguments.chats), (0, {}))
        kind = "pair" if isinstance(first, dict) and "chosen" in first else "targets"
        folder = str(arguments.output.resolve().parent)
        converter = Converter(
            arguments.model,
            kind,
            folder,
            takes_images=True,
            ignore_columns=arguments.ignore_columns,
        )
        # Whoever may not read the chats may not read their ids.
        os.umask(os.umask(0) | (0o077 & ~arguments.chats.stat().st_mode))
        write_ids(converter, arguments.chats, arguments.output)
    except (BadInput, OSError) as fault:
        parser.error(str(fault))
    for note in converter.summary()["notes"]:
        print(f"{arguments.chats}: {note}", file=sys.stderr)


if __name__ == "__main__":
    main()
