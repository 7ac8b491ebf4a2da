#!/usr/bin/env python3
"""Checks the layers of src/.

It fails if files import each other in a circle, if one above the seam names a back end, if one back
end imports another, or if a back end uses a part of the seam that outside back ends cannot.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SRC = Path(__file__).resolve().parent.parent / "src"
BACK_ENDS = [("backend", "cpu"), ("backend", "emulator"), ("backend", "gpu"), ("remote", "client")]
BELOW_SEAM = BACK_ENDS + [("backend", "host"), ("backend", "nvidia"), ("backend", "amd")]
MAY_NAME_BACK_ENDS = [("cuda",), ("hip",), ("device", "open"), ("device", "workers"), ("testing", "fault")]
USE = re.compile(r"^ *(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
INLINE = re.compile(r"(?<!pub\(in )\b(?:crate|super)(?:::\w+)+")
PRIVATE = re.compile(r"pub\(crate\) (?:unsafe )?(?:fn |const |struct |trait |type )?(\w+)[(<: ]")

Module = tuple[str, ...]


def module_of(file: Path) -> Module:
    parts = file.relative_to(SRC).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def code_of(file: Path) -> str:
    """The file less its comments, its unit tests and its inline modules' imports."""
    code = re.sub(r"//.*", "", file.read_text(encoding="utf-8")).split("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r"^ +use super::[^;]+;", "", code, flags=re.MULTILINE)


def paths(tree: str) -> Iterator[Module]:
    """Expands the likes of `a::{b, c::{d, e}}`."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)) + [","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ",}" and path:
            yield tuple(part for part in prefixes[-1] + path if part != "self")
        if token == "}":
            prefixes.pop()
        path = () if token in "{,}" else path + (token,)


CODE = {module_of(file): code_of(file) for file in SRC.rglob("*.rs") if not file.stem.endswith("tests")}


def resolve(within: Module, path: Module) -> Module:
    """The module that defines what `path` names, which is `within` for another crate's item."""
    if path[0] not in ("crate", "super") and within + path[:1] not in CODE:
        return within
    module = within
    for index, part in enumerate(path):
        if part in ("crate", "super"):
            module = () if part == "crate" else module[:-1]
        elif module + (part,) in CODE:
            module += (part,)
        else:
            imports = (found for _, tree in USE.findall(CODE[module]) for found in paths(tree))
            source = next((found for found in imports if found[-1] == part and len(found) > 1), None)
            return resolve(module, source + path[index + 1 :]) if source else module
    return module


def imports(module: Module) -> set[Module]:
    """A module's re-exports do not count, since their users are led to the source."""
    code = CODE[module]
    used = [path for is_export, tree in USE.findall(code) if not is_export for path in paths(tree)]
    used += [tuple(path.split("::")) for path in INLINE.findall(USE.sub("", code))]
    return {resolve(module, path) for path in used} - {module, ()}


def is_in(module: Module, folders: Sequence[Module]) -> bool:
    return any(module[: len(folder)] == folder for folder in folders)


def may_import(module: Module, used: Module) -> bool:
    if not is_in(used, BELOW_SEAM) or is_in(module, MAY_NAME_BACK_ENDS):
        return True
    if is_in(used, BACK_ENDS):
        return module[:2] == used[:2]
    return is_in(module, BELOW_SEAM)


def private_uses() -> Iterator[str]:
    seam = "".join(code for module, code in CODE.items() if is_in(module, [("backend",)]) and not is_in(module, BELOW_SEAM))
    if "doc(hidden)" in seam:
        yield "the seam has a hidden item"
    for private in set(PRIVATE.findall(seam)) - {"mod", "use"}:
        for module, code in CODE.items():
            if is_in(module, BELOW_SEAM) and re.search(rf"(?<!self)(\.|::){private}\b", code):
                yield f"{'::'.join(module)} uses `{private}`, which is private to the seam"


def main() -> None:
    graph = {module: imports(module) for module in CODE}
    name = "::".join
    problems = [
        f"{name(module)} names the back end in {name(used)}"
        for module, all_used in graph.items()
        for used in all_used
        if not may_import(module, used)
    ]
    problems += private_uses()
    while True:
        try:
            TopologicalSorter(graph).prepare()
            break
        except CycleError as error:
            circle = error.args[1][::-1]
            problems.append("a circle of imports: " + " -> ".join(map(name, circle)))
            graph[circle[0]].discard(circle[1])
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
