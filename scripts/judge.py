#!/usr/bin/env python3
"""Runs other projects' tests, unmodified, under gpu-emulate.

Those tests pass on real GPUs, so they judge the stand-in driver. The script fetches each project into
target/judges, and fails if a test fails that is not listed below with the ability that it needs.
It also tests this repository's packages that depend on those projects.
cuda-core and cuda-async need libclang to build, and each build of candle takes ten minutes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "target" / "judges"
EMULATE = WORK / "bin" / "gpu-emulate"
TIMEOUT_SECONDS = 1800

NVRTC = ["nvidia-cuda-nvrtc==13.0.*"]
PARTS = ["cuda-nvrtc", "cuda-runtime", "cuda-crt", "cuda-cccl", "cuda-nvcc", "nvvm"]
TOOLKIT = [f"nvidia-{part}==13.0.*" for part in PARTS] + ["nvidia-curand==10.4.0.*"]
CUDA_CORE = ["cuda-core==1.3.1", "cuda-bindings==13.5.1", "cuda-pathfinder==1.10.2", "numpy"]
CUDARC_FEATURES = ["--no-default-features", "--features=std,driver,nvrtc,cublas,curand,f16,dynamic-loading,cuda-13000"]

# These tests are not expected to pass. Each is listed with the ability that it needs.
NEEDS = {
    "test_default_pinned_host_reads_are_faster_than_write_combined": "slow write-combined memory",
    "test_pinned_copy_is_faster": "a GPU's timing: copies from pinned memory must be faster",
    "test_par_launch": "a GPU's timing: two kernels must take the time of one",
    "test_launch_with_half": "NVRTC 12, and a toolkit's headers in /usr/include",
    "08-cupti": "CUPTI",
    "cufile-copy": "cuFile",
    "vmm_single_gpu_roundtrip": "virtual memory management",
    "vmm_alloc_map_set_access_roundtrip": "virtual memory management",
    "p2p_vmm_cross_gpu_access": "virtual memory management",
    "multicast_two_gpu_team_roundtrip": "multicast, without which the test skips itself",
    "device_buffer_cast_bounds": "NVIDIA's own workspace, whose paths are in an expected compiler error",
    "ab_reactor_variants": "a release build: it is a benchmark, and uses no GPU",
}
QUANTIZED = ["q2k", "q3k", "q4k", "q5k", "q6k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
QUANTIZED_PRODUCTS = ["qmm", "qmm_b", "qmm_n"] + [f"quantized_matmul_{kind}" for kind in QUANTIZED]
NEEDS |= {f"{product}_cuda": "libcudart" for product in QUANTIZED_PRODUCTS}

# These reports are right. Any other report fails the project, since it is likely to be a false alarm.
EXPECTED_REPORTS = {
    # One test fails an assertion on purpose. The wrapper of the grouped product passes host memory.
    "cudarc": ["assertion `", "lists of matrices in pageable host memory"],
    # This release frees a module's variable.
    "cudarc-0.17": ["is no live allocation, in cuMemFreeAsync"],
    # One test traps on purpose. Others fill one buffer from several streams at once.
    "cuda-async": ["kernel `fault_kernel`: trap", "cuMemsetD8Async writes it"],
    # After a copy between devices, cudarc leaves the other device's context current. So it copies and
    # frees on that context's per-thread stream, which has not waited for the allocation.
    "candle": ["cuMemAllocAsync writes it on a thread's default stream"],
    # One test traps on purpose.
    "candle-example": ["kernel `fail`: trap"],
}


@dataclass(frozen=True)
class Outcome:
    name: str
    has_passed: bool
    output: str = ""


def need_of(test: str) -> str | None:
    return NEEDS.get(test.split("::")[-1])


def install_wheels(name: str, wheels: Sequence[str]) -> Path:
    folder = WORK / name
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(partial)]
        subprocess.run([*pip, *wheels], check=True)
        partial.rename(folder)
    return folder


def environment(name: str, wheels: Sequence[str]) -> dict[str, str]:
    """Returns the variables with which a project finds a toolkit that is made of these wheels."""
    toolkit = install_wheels(name, wheels) / "nvidia" / "cu13"
    # The wheel lacks the name under which the linker looks for the runtime.
    runtime = toolkit / "lib" / "libcudart.so"
    if runtime.with_suffix(".so.13").exists() and not runtime.exists():
        runtime.symlink_to("libcudart.so.13")
    return os.environ | {
        "CARGO_TARGET_DIR": str(WORK / "target"),
        "CARGO_INCREMENTAL": "0",
        "CARGO_PROFILE_DEV_DEBUG": "false",
        "CUDA_COMPUTE_CAP": "80",
        "CUDA_HOME": str(toolkit),
        "CUDA_TOOLKIT_PATH": str(toolkit),
        "LD_LIBRARY_PATH": str(toolkit / "lib"),
        "PATH": f"{toolkit / 'bin'}:{os.environ['PATH']}",
        "RUSTDOCFLAGS": "",
    }


def fetch_crate(name: str, version: str) -> Path:
    folder = WORK / f"{name}-{version}"
    if not folder.exists():
        manifest = WORK / "fetch" / "Cargo.toml"
        manifest.parent.mkdir(parents=True, exist_ok=True)
        package = '[package]\nname = "fetch"\nedition = "2024"\n[lib]\npath = "lib.rs"\n'
        manifest.write_text(f'{package}[dependencies]\n{name} = "={version}"\n')
        metadata = subprocess.check_output(["cargo", "metadata", "--format-version=1"], cwd=manifest.parent)
        found = next(it for it in json.loads(metadata)["packages"] if it["name"] == name)
        shutil.copytree(Path(found["manifest_path"]).parent, folder)
    return folder


@dataclass(frozen=True)
class Project:
    folder: Path
    variables: dict[str, str]
    cargo_options: Sequence[str] = ()

    def emulate(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [EMULATE, *command],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )

    def program(self, name: str, *command: str) -> Outcome:
        ended = self.emulate(*command)
        return Outcome(name, ended.returncode == 0, ended.stdout + ended.stderr)

    def examples(self) -> Iterator[Outcome]:
        for name in sorted(file.stem for file in self.folder.glob("examples/*.rs")):
            if need_of(name):
                yield Outcome(name, has_passed=False)
            else:
                yield self.program(name, "cargo", "run", "--quiet", *self.cargo_options, "--example", name)

    def tests(self, targets: Sequence[str], filters: Sequence[str] = ()) -> Iterator[Outcome]:
        """Runs the tests together, as their authors do, and then each ignored test by itself."""
        cargo = ["cargo", "test", "--no-fail-fast", *self.cargo_options, *targets, "--"]
        listing = self.emulate(*cargo, *filters, "--list")
        if listing.returncode != 0:
            sys.exit(f"{self.folder.name} does not build:\n{listing.stderr}")
        skips = [f"--skip={name}" for name in NEEDS]
        ended = self.emulate(*cargo, *filters, *skips)
        output = ended.stdout + ended.stderr
        results = re.findall(
            r"^test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (\w+)", ended.stdout, re.MULTILINE
        )
        # Several test programs may each have a test of one name.
        for name in re.findall(r"^(.+): test$", listing.stdout, re.MULTILINE):
            if need_of(name):
                yield Outcome(name, has_passed=False)
            elif (name, "ok") in results:
                results.remove((name, "ok"))
                yield Outcome(name, has_passed=True, output=output)
            elif (name, "ignored") not in results:
                yield Outcome(name, has_passed=False, output=output)
            elif "--doc" not in targets:
                alone = self.emulate(*cargo, name, "--exact", "--ignored")
                yield Outcome(name, alone.returncode == 0, alone.stdout + alone.stderr)


def cudarc() -> Iterator[Outcome]:
    project = Project(fetch_crate("cudarc", "0.19.10"), environment("nvrtc", NVRTC), CUDARC_FEATURES)
    yield from project.examples()
    # One test's wait for the whole context would ruin another test's capture, on a GPU too.
    yield from project.tests(["--lib"], ["driver::", "nvrtc::", "cublas::", "--test-threads=1"])


def old_cudarc() -> Iterator[Outcome]:
    """Runs the examples of a release that loads every symbol at its start."""
    yield from Project(fetch_crate("cudarc", "0.17.8"), environment("nvrtc", NVRTC), CUDARC_FEATURES).examples()


def nvidia_crate(name: str) -> Iterator[Outcome]:
    project = Project(fetch_crate(name, "0.5.0"), environment("toolkit", TOOLKIT))
    yield from project.examples()
    yield from project.tests(["--tests"])
    yield from project.tests(["--doc"])


def candle() -> Iterator[Outcome]:
    project = Project(fetch_crate("candle-core", "0.11.1"), environment("toolkit", TOOLKIT), ["--features=cuda"])
    yield from project.tests(["--tests"], ["gpu", "cuda"])


def python() -> Iterator[Outcome]:
    variables = environment("toolkit", TOOLKIT) | {"PYTHONPATH": str(install_wheels("python", CUDA_CORE))}
    launch = Path(__file__).resolve().with_name("judge_cuda_core.py")
    for form in ["ptx", "cubin", "fatbin-none", "fatbin-speed", "fatbin-size"]:
        yield Project(WORK, variables).program(form, sys.executable, str(launch), form)


def own_package(folder: str) -> Iterator[Outcome]:
    """Lints and tests a package of this repository that needs a toolkit, and so is too slow to build in CI."""
    clippy = {"RUSTC_WORKSPACE_WRAPPER": "clippy-driver", "CLIPPY_ARGS": "-Dwarnings"}
    project = Project(ROOT / folder, environment("toolkit", TOOLKIT) | clippy, ["--locked"])
    yield project.program("build", "cargo", "build", "--locked", "--all-targets")
    yield from project.tests(["--tests"])


JUDGES: dict[str, Callable[[], Iterator[Outcome]]] = {
    "cudarc": cudarc,
    "cudarc-0.17": old_cudarc,
    "cuda-core": lambda: nvidia_crate("cuda-core"),
    "cuda-async": lambda: nvidia_crate("cuda-async"),
    "candle": candle,
    "python": python,
    "raw-streams": lambda: own_package("tests/foreign"),
    "candle-example": lambda: own_package("examples/candle"),
}


def judge(name: str) -> bool:
    """Prints the outcomes of one project's tests, and returns whether they are as expected."""
    print(f"== {name}", flush=True)
    outcomes = list(JUDGES[name]())
    unexpected = [it for it in outcomes if not it.has_passed and not need_of(it.name)]
    for output in dict.fromkeys(outcome.output for outcome in unexpected):
        print(output)
    for outcome in outcomes:
        if not outcome.has_passed:
            need = need_of(outcome.name)
            print(f"  {outcome.name} needs {need}" if need else f"  {outcome.name} FAILED")
    outputs = "\n".join({outcome.output for outcome in outcomes})
    reports = set(re.findall(r"gpu-emulate: .*(?:\n  \S.*)*", outputs))
    alarms = [it for it in reports if not any(part in it for part in EXPECTED_REPORTS.get(name, []))]
    for report in alarms:
        print(f"  UNEXPECTED {report}")
    passed = sum(outcome.has_passed for outcome in outcomes)
    print(f"{name}: {passed} of {len(outcomes)} passed", flush=True)
    return passed > 0 and not unexpected and not alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(JUDGES)}; all by default")
    names = parser.parse_args().names or list(JUDGES)
    if unknown := [name for name in names if name not in JUDGES]:
        parser.error(f"there is no project {unknown[0]}")
    install = ["cargo", "install", "--quiet", "--locked", "--path", "crates/gpu-emulate", "--root", str(WORK)]
    subprocess.run(install, cwd=ROOT, check=True)
    verdicts = [judge(name) for name in names]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
