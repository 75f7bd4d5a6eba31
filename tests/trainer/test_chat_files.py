"""Files of chats in every format and encoding, whole and damaged."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from lockstep_helper.convert import Converter, write_ids
from lockstep_helper.files import BadInput
from sample_chats import CHAT, TOKENIZER, turn

pytestmark = pytest.mark.cpu_build


def test_files_as_people_save_them(tmp_path):
    rows = [
        {"messages": CHAT},
        {"messages": [CHAT[1], turn("assistant", "x", weight=0), *CHAT[1:]]},
    ]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    indented = json.dumps(rows, indent=2, ensure_ascii=False)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "table")
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    converter = Converter(str(tmp_path / "tokenizer"), "targets")

    def read(content):
        (tmp_path / "chats").write_bytes(content)
        write_ids(converter, tmp_path / "chats", tmp_path / "ids")
        return [json.loads(line) for line in (tmp_path / "ids").read_text().splitlines()]

    for content in [
        "\n".join(lines).encode(),
        ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        b"".join((line + "\n").encode("utf-8-sig") for line in lines),
        "\r\n".join(lines).encode("utf-16"),
        indented.encode("utf-8-sig"),
        json.dumps(rows).encode(),
        "".join(json.dumps(row, indent=1) for row in rows).encode(),
        "\n".join(json.dumps(row["messages"]) for row in rows).encode(),
        (tmp_path / "table").read_bytes(),
    ]:
        assert read(content) == [converter.convert(row) for row in rows]
    # Rows that lie across the pieces in which a file is read.
    many = [{"text": "é" * n, "id": [None, -1.5e-3, True] * 9000} for n in range(1, 4)]
    assert read(json.dumps(many).encode()) == [converter.convert(row) for row in many]
    for content, said in [
        (f"{lines[0]}\n\n{lines[1][:-9]}\n{lines[0]}".encode(), "chats:3: it is not JSON"),
        (f'{lines[0]}\n{{"text": "caf'.encode() + b'\xe9"}', "chats:2: it is not UTF-8"),
        (indented[:-2].encode(), "cut short"),
        (",\n".join(lines).encode(), "chats:2: a comma follows"),
        (b'[\n{"text": "a"}\n{"text": "b"}]', "chats:3: the array lacks a comma"),
        (b'[\n{"text": "a"},\n,{"text": "b"}]', "chats:3: it is not JSON"),
        (json.dumps([rows[0], *CHAT]).encode(), "chats:2: "),
        (b'[{"text": "a"}, {"text": "b"}, {"foo": 1}]', "chats:3: it has foo"),
        (b'[\n{"text": "a"},\n{"foo": 1}]', "chats:3: it has foo"),
        ((tmp_path / "table").read_bytes()[:-20], "damaged Parquet"),
        (b"\n", "no samples"),
        (b'{"text": "a"}\n{"text": "' + b"a" * 2**26, "chats:2: .* limit of 64 MiB"),
    ]:
        with pytest.raises(BadInput, match=said):
            read(content)
