"""The code has the shape that docs/architecture.md says it has."""

import json
import re
import shlex

import pytest
from jobs import BUILD, SOURCE, run

PAGE = (SOURCE / "docs/architecture.md").read_text()
CORE = sorted(path for path in (SOURCE / "core").rglob("*") if path.suffix in (".h", ".cpp"))
FLOORS = re.findall(r"^\| `(\w+)/` \|", PAGE.split("| folder of `core/`")[1].split("\n\n")[0], re.M)


def files_with(pattern):
    found = [path for path in CORE if re.search(pattern, path.read_text())]
    return {str(path.relative_to(SOURCE / "core")) for path in found}


def test_the_diagram_has_the_transitions_of_the_table():
    source = (SOURCE / "core/params/gradient.cpp").read_text()
    events = re.search(r"// +(accumulate .*)", source)[1].split()
    rows = {
        state: dict(zip(events, re.findall(r"\w+", cells), strict=True))
        for state, cells in re.findall(r"/\* (\w+) +\*/ \{(.*)\}", source)
    }
    header = re.sub(r"///.*", "", (SOURCE / "core/params/gradient.h").read_text())
    for name, labels in (("GradientState", list(rows)), ("Event", events)):
        members = re.search(rf"enum class {name} : uint8_t \{{(.*?)\}}", header, re.S)[1]
        assert re.findall(r"\w+", members) == labels

    for row in rows.values():
        assert (row.pop("zero"), row.pop("clear")) == ("zero", "none")
    table = {
        (state, target, event)
        for state, row in rows.items()
        for event, target in row.items()
        if target not in ("no", state)
    }
    assert set(re.findall(r"(\w+) --> (\w+): (\w+)", PAGE)) == table


@pytest.mark.parametrize("title", ["One batch", "One gradient"])
def test_each_stop_is_a_function_of_its_file(title):
    section = PAGE.split(f"## {title}\n")[1].split("\n## ")[0]
    stops = re.findall(r"^\| (\d+) \| `(.+?)`, `(.+?)` \|", section, re.M)
    assert 0 < len(stops) <= 15
    for position, (number, file, function) in enumerate(stops, 1):
        assert int(number) == position
        assert f"{function}(" in (SOURCE / file).read_text()


def test_a_floor_can_include_only_the_floors_below_it():
    assert sorted(FLOORS) == sorted(path.name for path in SOURCE.glob("core/*/"))
    assert not files_with(r'#include "[^"]*/')
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    for position, floor in enumerate(FLOORS):
        command = next(e["command"] for e in commands if f"/lockstep_{floor}.dir/" in e["output"])
        roots = [word for word in shlex.split(command) if word.startswith("-I")]
        # The preprocessor prints the name of each floor of which it can find a source.
        probe = "".join(
            f"#if __has_include(<lockstep/core/{other}/{file.name}>)\n{other}\n#endif\n"
            for other in FLOORS
            for file in [next((SOURCE / "core" / other).iterdir())]
        )
        (BUILD / "floors.cpp").write_text(probe)
        visible = run("clang++", "-E", "-P", *roots, BUILD / "floors.cpp").out.split()
        assert visible == [*FLOORS[: min(position, 5)], floor]


def test_only_the_adapters_know_the_classes_of_modules():
    assert files_with(r"torch::(nn|jit)::Module") == {"model_view.h", "model/adapters.cpp"}


def test_only_make_layout_chooses_by_the_sharding():
    assert files_with(r"(case|==|!=) Sharding::") == {"params/layout.cpp"}
    users = files_with(r"\b(Replicated|Sharded|Block)(Gradient|Bucket)\b")
    users |= files_with(r"\b(FullySharded|ShardedOptimizer)\b")
    assert all(file.startswith("params/") for file in users)
