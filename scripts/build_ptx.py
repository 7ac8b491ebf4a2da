#!/usr/bin/env python3
"""Compiles the built-in kernels, and those of the driver's tests, to PTX. Needs no GPU.

    scripts/build_ptx.py            rewrites the PTX files
    scripts/build_ptx.py --check    fails if one is out of date

The compiler is the oldest that the crate supports, since a driver refuses PTX newer than itself.
It is installed with pip under target/.
"""

import argparse
import ctypes
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "src/backend/nvidia/builtins"
NVRTC_VERSION = "12.0.140"
OPTIONS = ["--gpu-architecture=compute_60", "--std=c++17", f"--include-path={KERNELS}"]


def load_nvrtc() -> ctypes.CDLL:
    folder = ROOT / f"target/nvrtc-{NVRTC_VERSION}"
    libraries = folder / "nvidia/cuda_nvrtc/lib"
    if not libraries.exists():
        package = f"nvidia-cuda-nvrtc-cu12=={NVRTC_VERSION}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(folder), package], check=True)
    # NVRTC opens this by name, and finds it once it is loaded.
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()
    text, name = source.read_text(encoding="utf-8").encode(), source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(output(nvrtc, program, "ProgramLog"))
    return f"// Generated from {source.name} by scripts/build_ptx.py.\n" + output(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compiles the built-in kernels to PTX.")
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    for source in [*sorted(KERNELS.glob("*.cu")), ROOT / "tests/driver/claims/kernels.cu"]:
        ptx, target = compile_ptx(nvrtc, source), source.with_suffix(".ptx")
        if not check:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target.relative_to(ROOT)} is out of date: run scripts/build_ptx.py")


if __name__ == "__main__":
    main()
