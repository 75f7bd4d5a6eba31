"""docs/api.md against the installed headers."""

import re

import pytest
from jobs import BUILD, SOURCE, run

PAGE = (SOURCE / "docs/api.md").read_text()
SPANS = set(re.findall(r"`([^`\n]+)`", PAGE))
NAMED_HEADERS = {span for span in SPANS if span.endswith(".h")}
# These names belong to PyTorch, to C++ or to the reader's program.
FOREIGN = re.compile(r"torch[.:]|std::|catch$|\.grad$")


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """The code of each installed header, without its comments."""
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", prefix)
    root = prefix / "include/lockstep"
    return {
        str(path.relative_to(root)): re.sub(r"//.*", "", path.read_text())
        for path in root.rglob("*.h")
    }


def words(text):
    return set(re.findall(r"[A-Za-z_]\w*", text))


def test_it_names_each_header_that_has_public_names(headers):
    opens_public_namespace = re.compile(r"^namespace lockstep(::(?!detail)\w+)* \{", re.M)
    public = {name for name, code in headers.items() if opens_public_namespace.search(code)}
    assert "core/ema.h" in public
    # The scans are declared beside their kernels, and programs include them as models/scan.h.
    assert public - NAMED_HEADERS == {"ops/scan.h"}
    assert NAMED_HEADERS - set(headers) == set()


def test_each_name_that_it_mentions_exists(headers):
    mentioned = words(" ".join(span for span in SPANS - NAMED_HEADERS if not FOREIGN.match(span)))
    assert "backward_mean" in mentioned
    assert mentioned - words(" ".join(headers.values())) == set()
