#!/usr/bin/env python3
"""Lists the public API, one signature a line, from the pages that `cargo doc` has written.

    cargo doc --no-deps --all-features
    scripts/public_api.py            rewrites api.txt
    scripts/public_api.py --check    fails if api.txt is not current

A change to a line that the manual shows needs an upgrade step in CHANGELOG.md.
"""

import argparse
import html
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "doc/gpu_futures"
LISTING = ROOT / "api.txt"
SIGNATURE = re.compile(r'<section id="([^"]+)" class="([^"]+)">.*?class="code-header">(.*?)</h[34]>', re.S)
FIELD = re.compile(r'<span id="((?:variant\.\w+\.field|structfield)\.\w+)".*?<code>(.*?)</code>', re.S)
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.S)
# The methods of a `Deref` target are not ours to keep.
BORROWED = re.compile(r'id="deref-methods.*?id="trait-implementations"', re.S)
# Auto traits that come and go with private fields, or with the compiler.
UNPROMISED = re.compile(r"\b(Freeze|UnwindSafe|RefUnwindSafe|UnsafeUnpin|StructuralPartialEq)\b|!(Send|Sync|Unpin)")


def text(markup: str) -> str:
    words = html.unescape(re.sub(r"<[^>]+>", "", markup.replace("<div", " <div"))).replace("ⓘ", "")
    return " ".join(words.split()).replace("( ", "(").replace(", )", ")").rstrip(",")


def signatures(page: Path) -> Iterator[str]:
    markup = page.read_text(encoding="utf-8").split('id="blanket-implementations"')[0]
    markup = BORROWED.sub("", markup)
    for declaration in DECLARATION.findall(markup):
        yield text(declaration).split(" {")[0]
    for anchor, classes, signature in SIGNATURE.findall(markup):
        is_inherited = "trait-impl" in classes and not anchor.startswith("associatedtype")
        if not is_inherited and not UNPROMISED.search(text(signature)):
            yield ("required " if anchor.startswith("tymethod") else "") + text(signature)
    for anchor, field in FIELD.findall(markup):
        yield f"{anchor.rsplit('.', 1)[0]} {text(field)}"


def current() -> set[str]:
    pages = re.findall(r'<li><a href="([^"#]+\.html)">([^<]+)</a>', (PAGES / "all.html").read_text(encoding="utf-8"))
    return {f"{path}: {signature}" for page, path in pages for signature in signatures(PAGES / page)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Keeps api.txt.")
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    listed, found = set(LISTING.read_text().splitlines()), current()
    if not check:
        LISTING.write_text("".join(f"{line}\n" for line in sorted(found)))
    elif changed := sorted(found ^ listed):
        sys.exit("\n".join(["These public items are new, changed or gone; run scripts/public_api.py:", *changed]))


if __name__ == "__main__":
    main()
