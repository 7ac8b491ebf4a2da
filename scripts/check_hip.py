#!/usr/bin/env python3
"""Compares the crate's declarations of HIP with the published bindings of every release that they cover.

The bindings are those of the package cubecl-hip-sys, which bindgen made from AMD's headers.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "target" / "hip-bindings"
OURS = (ROOT / "src/backend/amd/api.rs").read_text()
PACKAGE, VERSION = "cubecl-hip-sys", "7.14.6085002"

# Two types are passed in the same way if they have the same class.
CLASSES = {
    "32 bits": "u32 i32 c_int c_uint",
    "64 bits": "usize CUdeviceptr CUstream CUevent CUmodule CUfunction Pointers Program Texts Callback HostFunction",
}
CLASS_OF = {name: kind for kind, names in CLASSES.items() for name in names.split()}


def fetch() -> Path:
    """Returns the folder of the bindings, which cargo downloads."""
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / "lib.rs").touch()
    (WORK / "Cargo.toml").write_text(
        f'[workspace]\n[package]\nname = "fetch"\nedition = "2021"\n[lib]\npath = "lib.rs"\n'
        f'[dependencies]\n{PACKAGE} = "={VERSION}"\n'
    )
    metadata = subprocess.run(["cargo", "metadata", "--format-version=1"], cwd=WORK, check=True, capture_output=True)
    (manifest,) = (it["manifest_path"] for it in json.loads(metadata.stdout)["packages"] if it["name"] == PACKAGE)
    return Path(manifest).parent / "src" / "bindings"


def find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.DOTALL)
    if not found:
        raise LookupError(f"nothing matches {pattern}")
    return found[1]


def class_of(type_: str, bindings: str) -> str:
    type_ = type_.strip()
    if type_.startswith("*") or "Option<" in type_:
        return "64 bits"
    name = type_.split("::")[-1]
    alias = rf"(?:pub type {name} =\s*|pub use self::(?=\w+ as {name};))([^; ]+)"
    return CLASS_OF.get(name) or class_of(find(alias, bindings), bindings)


def declarations(bindings: str) -> Iterator[tuple[str, object, object]]:
    """Yields each declaration's name, what the crate says of it, and what the bindings say."""
    for name, parameters in re.findall(r"fn (hip\w+)\((.*?)\);", OURS, re.DOTALL):
        published = re.findall(r"\w+: ([^,]+)", find(rf"pub fn {name}\((.*?)\)\s*->", bindings))
        yield name, [class_of(it, "") for it in parameters.split(",")], [class_of(it, bindings) for it in published]
    for name, value in re.findall(r"const (hip\w+): u32 = ([\d_]+);", OURS):
        yield name, int(value), int(find(rf"pub const (?:\w+_)?{name}:\s*\w+\s*=\s*(\d+);", bindings))


def has_our_layout(bindings: str) -> bool:
    """Lets rustc lay out `hipDeviceProp_tR0600`, since some of the bindings state no offsets."""
    ours = find(r"(#\[repr\(C, align.*?\})", OURS).replace("pub(super) ", "")
    checks = """
        const _: () = assert!(size_of::<Properties>() == size_of::<hipDeviceProp_tR0600>());
        const _: () = assert!(align_of::<Properties>() == align_of::<hipDeviceProp_tR0600>());
        const _: () = assert!(
            std::mem::offset_of!(Properties, architecture) == std::mem::offset_of!(hipDeviceProp_tR0600, gcnArchName)
        );
    """
    rustc = ["rustc", "-", "--edition=2021", "--crate-type=lib", "--emit=metadata", "--cap-lints=allow"]
    return subprocess.run(rustc, cwd=WORK, input=bindings + ours + checks, text=True, check=False).returncode == 0


def main() -> int:
    mismatches = 0
    files = sorted(fetch().glob("bindings_*.rs"))
    for file in files:
        bindings = file.read_text()
        compared = [*declarations(bindings), ("the equality of the layouts", True, has_our_layout(bindings))]
        for name, ours, published in compared:
            if ours != published:
                mismatches += 1
                print(f"{file.name}: {name} is {published}, but the crate has {ours}")
        print(f"{file.name}: compared {len(compared)} declarations")
    return 1 if mismatches or not files else 0


if __name__ == "__main__":
    sys.exit(main())
