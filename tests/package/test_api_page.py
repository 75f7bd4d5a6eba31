"""docs/api.md against the installed headers."""

import re

from jobs import BUILD, SOURCE, run

HIDDEN = [
    r"namespace detail \{.*?\n\}  // namespace detail",
    r"namespace lockstep::(\w+::)?detail \{.*",
    r"\n (private|protected):.*?(?=\n\};|\n public:)",
    r"/// For lockstep's own use.*?(?=\n\n|\n\};)",
    r"//.*?$",
    r"^#.*?$",
]
DECLARED = r"^(?:class|struct|enum class|using|TORCH_MODULE\() ?(\w+)"
# A function, a member or an enumerator, once the template arguments are gone.
NAMED = r"^(?:[\w:&*\[\]]+ )*(\w+)(?:\(| =|;|,$)"


def public_names(text):
    text = re.sub(r"namespace detail \{\nclass \w+;\n\}", "", text)
    text = re.sub(r"^(class [^\n]*\{).*?\n public:", r"\1", text, flags=re.DOTALL | re.MULTILINE)
    for pattern in HIDDEN:
        text = re.sub(pattern, "", text, flags=re.DOTALL | re.MULTILINE)
    in_type = False
    for line in text.splitlines():
        plain = re.sub(r"<.*>(?=[ &*])", "", line).rstrip()
        if not line.startswith(" ") and line:
            in_type = bool(re.match(r"(class|struct|enum)", line))
        elif in_type and not line.startswith("   "):
            plain = plain.lstrip()
        if found := re.match(DECLARED, plain) or re.match(NAMED, plain):
            yield found[1].removesuffix("Impl")


def test_it_has_every_public_name(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    headers = tmp_path.glob("include/**/*.h")
    names = {name for header in headers for name in public_names(header.read_text())}
    assert {"backward_mean", "bucket_bytes", "shm", "Ema", "cross_scan"} <= names
    code = " ".join(re.findall(r"`([^`\n]+)`", (SOURCE / "docs/api.md").read_text()))
    assert names - set(re.findall(r"\w+", code)) == set()
