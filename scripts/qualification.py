#!/usr/bin/env python3
"""Runs the tests, examples and short benchmarks on the best device, and writes a report."""

# `scripts/qualify --pack` copies this file alone, so it imports only the standard library.

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from select import select as wait_for_files

ARCHIVE = "programs.tar.xz"
BUILD = "build.txt"
# The seconds of a whole run. The rest of 8 minutes is for unpacking, and for killing what hangs.
BUDGET = 465.0
# A test that has not ended after this many seconds is killed, and the next one goes on.
TEST_SECONDS = 25.0

FIGURE = re.compile(r"^ *(.+?) +(\S+)  target ([<>]= \S+) +(met|MISSED)$", re.MULTILINE)
TEST = re.compile(r"^test (\S+) \.\.\. (\w*)", re.MULTILINE)
# A program prints `skipped: WHY` if it did nothing, and `skipped PART: WHY` if it left a part out.
SKIPPED = re.compile(r"^skipped ?(.*?: .+)$", re.MULTILINE)
TIMED_OUT = "timed out"
HUNG = "hung"

# Starts the driver with nothing of the crate, prints the type of the GPU if there is one, and then stays alive.
# A driver that fails for another reason than "no device" or "stub library" has a GPU that is broken.
HOLD_DRIVER = """
import ctypes, os, sys
def starts(library, function, device_file):
    try:
        return getattr(ctypes.CDLL(library), function)(0) not in (100, 34)
    except OSError:
        return os.path.exists(device_file)
has_nvidia = starts("libcuda.so.1", "cuInit", "/dev/nvidiactl")
folders = ["", os.environ.get("ROCM_PATH", "/opt/rocm") + "/lib/"]
libraries = [f"{folder}libamdhip64.so{version}" for folder in folders for version in ["", ".7", ".6"]]
has_amd = not has_nvidia and any(starts(library, "hipInit", "") for library in libraries)
print("cuda" if has_nvidia else "hip" if has_amd else "none", flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Step:
    name: str
    program: str
    arguments: str
    # Its share of the budget, which it gets even if every step before it hangs.
    seconds: float
    # The type of GPU that it needs, if any: `cuda` or `hip`.
    needs_gpu: str = ""
    # It needs matrix products or CUDA's own calls if it is given a GPU.
    skips_hip: bool = False
    # Its tests check guesses at the worst, so a driver that fails them is a better one.
    may_differ: bool = False

    def why_not_on(self, device: str) -> str:
        """Returns why the step cannot run on this device, or nothing if it can."""
        if self.needs_gpu and not device.startswith(f"{self.needs_gpu}:"):
            return f"it needs an {'AMD' if self.needs_gpu == 'hip' else 'NVIDIA'} GPU"
        return "it needs matrix products or CUDA's own calls" if self.skips_hip and device.startswith("hip:") else ""


def example(name: str, arguments: str = "", seconds: float = 4, skips_hip: bool = False) -> Step:
    return Step(f"example {name} {arguments}".strip(), f"examples/{name}", arguments, seconds, skips_hip=skips_hip)


def bench(name: str, section: str, seconds: float) -> Step:
    title = f"bench {name} {section}".strip()
    return Step(title, f"benches/{name}", f"--short {section}", seconds, skips_hip=name in ["waits", "serving"])


PROBE = Step("device", "examples/best_device", "", 15)
# The most important come first.
STEPS = [
    Step("driver claims", "tests/driver", "claims:: --skip assumed", 75, needs_gpu="cuda"),
    Step("driver printf", "tests/driver", "printf::output_comes", 10, needs_gpu="cuda"),
    Step("hip", "tests/hip", "--ignored runtime:: --skip a_fault", 60, needs_gpu="hip"),
    Step("suite", "tests/suite", "--skip headers:: --skip includes:: --skip modules::", 75),
    Step("suite modules and headers", "tests/suite", "headers:: includes:: modules::", 20),
    Step("cudarc interop", "tests/interop", "", 15, needs_gpu="cuda"),
    Step("driver assumptions", "tests/driver", "claims::assumed", 20, needs_gpu="cuda", may_differ=True),
    Step("generate kernels", "tests/serving", "kernels::", 8, skips_hip=True),
    example("pipeline", seconds=8),
    example("serve", "--demo --clients 32", 8, skips_hip=True),
    *map(example, ["await_event", "join_streams", "timing", "random", "program", "remote"]),
    example("cudarc_interop", skips_hip=True),
    example("all_reduce", seconds=6, skips_hip=True),
    bench("waits", "latency", 24),
    bench("waits", "fan-out", 12),
    bench("waits", "launches", 6),
    bench("waits", "idle", 7),
    bench("waits", "timers", 3),
    bench("waits", "socket", 3),
    bench("waits", "busy", 4),
    bench("waits", "functions", 3),
    bench("serving", "", 16),
    bench("copies", "", 12),
    bench("builtins", "", 12),
    bench("programs", "", 12),
    bench("host", "", 10),
    bench("scaling", "", 5),
    bench("remote", "", 10),
    Step("remote tests", "tests/remote", "", 13),
    Step("emulator tests", "tests/emulator", "", 15),
    bench("emulator", "", 10),
]


@dataclass
class Outcome:
    step: Step
    verdict: str
    detail: str = ""
    log: str = ""
    seconds: float = 0.0
    skipped: list[str] = field(default_factory=list)


@dataclass
class Ended:
    # Empty if the program succeeded.
    failure: str
    stdout: str
    stderr: str


def execute(command: list[str], seconds: float, silent_seconds: float = float("inf")) -> Ended:
    """Runs `command`, and kills it with its children once it has taken, or been silent, too long."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True)
        except OSError as error:
            return Ended(str(error), "", "")
        start = spoke = time.monotonic()
        size = 0
        try:
            while (code := child.poll()) is None:
                now = time.monotonic()
                if size != (size := os.fstat(stdout.fileno()).st_size):
                    spoke = now
                if now - start > seconds or now - spoke > silent_seconds:
                    break
                time.sleep(0.02)
        finally:
            # A process that is stuck in a driver may never end.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait(0.3)
        if code is None:
            failure = TIMED_OUT if time.monotonic() - start > seconds else HUNG
        elif code < 0:
            failure = f"crashed with {signal.Signals(-code).name}"
        else:
            failure = f"exited with {code}" if code else ""
        stdout.seek(0)
        stderr.seek(0)
        return Ended(failure, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"))


def output_of(command: list[str]) -> str:
    ended = execute(command, 5)
    return f"unknown ({ended.failure})" if ended.failure else ended.stdout.strip()


def lacking(log: str, missing: list[str]) -> str | None:
    """Returns the missing library that a failure's `log` names as its cause."""
    return next((name for name in missing if f"cannot use {name}" in log or f'library: "{name}"' in log), None)


def run_program(step: Step, program: str, seconds: float, missing: list[str]) -> Outcome:
    ended = execute([program, *step.arguments.split()], seconds)
    log = ended.stdout + ended.stderr
    if ended.failure == TIMED_OUT:
        return Outcome(step, "not run", "it ran out of time", log)
    if ended.failure and (library := lacking(log, missing)):
        return Outcome(step, "skipped", f"it needs {library}")
    if ended.failure:
        return Outcome(step, "FAIL", ended.failure, log)
    skips = SKIPPED.findall(log)
    if whole := [skip[2:] for skip in skips if skip.startswith(": ")]:
        return Outcome(step, "skipped", whole[0])
    return Outcome(step, "pass", "; ".join(f"skipped {skip}" for skip in skips), log)


def run_tests(step: Step, program: str, seconds: float, missing: list[str]) -> Outcome:
    """Runs tests one at a time. After a hang or a crash, a new process takes up the rest."""
    deadline = time.monotonic() + seconds
    listed = execute([program, "--list", *step.arguments.split()], TEST_SECONDS)
    left = re.findall(r"^(\S+): test$", listed.stdout, re.MULTILINE)
    if not left:
        return Outcome(step, "FAIL", f"no tests were listed: {listed.failure}", listed.stderr)
    total, failed, log, skipped = len(left), [], "", []
    flags = ["--test-threads=1", "--exact", *(["--ignored"] if "--ignored" in step.arguments else [])]
    while left and (rest := deadline - time.monotonic()) > 0:
        ended = execute([program, *flags, *left], rest, TEST_SECONDS)
        # A failed test's output may repeat the lines of its own child process.
        verdicts = dict(reversed(TEST.findall(ended.stdout)))
        if ended.failure == TIMED_OUT:
            # The test that was running when the step's time ran out has not failed.
            verdicts = {name: verdict for name, verdict in verdicts.items() if verdict}
        bad = [name for name in left if verdicts.get(name, "ok") not in ("ok", "ignored")]
        failures = []
        for name in bad:
            output = ended.stdout.partition(f"---- {name} stdout ----")[2].partition("\n---- ")[0]
            if library := lacking(output, missing):
                skipped.append(f"{name}: it needs {library}")
            else:
                failures.append(f"{name} ({'failed' if verdicts[name] else ended.failure})")
        if ended.failure not in ("", TIMED_OUT) and not bad:
            failures = [f"the process ({ended.failure})"]
        failed += failures
        skipped += SKIPPED.findall(ended.stderr)
        log += ended.stdout.partition("\nfailures:\n")[2] + ended.stderr if failures else ""
        left = [name for name in left if name not in verdicts]
        if not verdicts:
            break
    skipped_tests = len({skip.partition(": ")[0] for skip in skipped})
    counts = {"tests": total, "skipped": skipped_tests, "not run": len(left)}
    detail = "; ".join([", ".join(f"{count} {what}" for what, count in counts.items() if count), *failed])
    if failed:
        verdict = "differs" if step.may_differ else "FAIL"
    elif left:
        verdict = "not run"
    else:
        verdict = "skipped" if skipped_tests >= total else "pass"
    return Outcome(step, verdict, detail, log, skipped=skipped)


def run_step(step: Step, programs: Path, seconds: float, missing: list[str]) -> Outcome:
    start, runner = time.monotonic(), run_tests if step.program.startswith("tests/") else run_program
    outcome = runner(step, str(programs / step.program), seconds, missing)
    outcome.seconds = time.monotonic() - start
    return outcome


def table(rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        return re.sub(r"([\\|`*<\[])", r"\\\1", text).replace("\n", "; ")

    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def markdown(machine: list[list[str]], outcomes: list[Outcome], planned: int) -> str:
    failures, skips, unfinished = (sum(o.verdict == verdict for o in outcomes) for verdict in ["FAIL", "skipped", "not run"])
    steps = [[o.step.name, o.verdict, f"{o.seconds:.1f}", o.detail] for o in outcomes]
    figures = [[o.step.name, *figure] for o in outcomes for figure in FIGURE.findall(o.log)]
    missed = sum(figure[-1] == "MISSED" for figure in figures)
    parts = [
        "# Qualification of gpu-futures",
        f"{len(outcomes)} of {planned} steps ended: {failures} failed, {skips} were skipped and {unfinished} were not run "
        f"to their end. {missed} of {len(figures)} figures missed their targets.",
        table([["Machine", ""], *machine]),
        "## Steps",
        table([["Step", "Result", "Seconds", "Detail"], *steps]),
        "## Figures",
        table([["Step", "Figure", "Measured", "Target", "Result"], *figures]),
        "## Output",
    ]
    for outcome in outcomes:
        lines = [*FIGURE.sub("", outcome.log).splitlines(), *(f"skipped {test}" for test in outcome.skipped)]
        if lines := [line for line in lines if line.strip()][-200:]:
            parts += [f"### {outcome.step.name}", "\n".join(f"    {line[:500]}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def describe(programs: Path, device: str | None) -> list[list[str]]:
    if os.environ.get("GPU_EMULATE"):
        gpus = "none: this is the stand-in driver, and its figures mean nothing"
    elif (device or "").startswith("hip:"):
        gpus = output_of(["rocm-smi", "--showproductname", "--showdriverversion", "--csv"])
    else:
        gpus = output_of(["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"])
    models = re.findall(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [
        ["Device", device or "unknown"],
        ["GPUs and driver", gpus],
        ["Processor", f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores"],
        ["System", platform.platform()],
        ["Build", (programs / BUILD).read_text()],
        ["Date", time.strftime("%Y-%m-%d %H:%M %Z")],
    ]


@contextlib.contextmanager
def started_driver() -> Iterator[str]:
    """Keeps the driver started, and yields the type of the machine's GPU, or `none`.

    Each claim runs in a process of its own. Without persistence mode, the driver takes seconds to
    start whenever no other process is using it.
    """
    holder = subprocess.Popen([sys.executable, "-c", HOLD_DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout
    try:
        # A driver that hangs or crashes at its start has a GPU too.
        has_answered = wait_for_files([holder.stdout], [], [], PROBE.seconds)[0]
        answer = holder.stdout.readline().decode().strip() if has_answered else ""
        yield answer or ("hip" if os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl") else "cuda")
    finally:
        holder.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            holder.communicate(timeout=1)


def add_to_library_path(files: list[Path], links: Path) -> None:
    """Lets cudarc find the libraries that the crate has found, and the NCCL of the same wheels."""
    files = files + [nccl for file in files for nccl in file.parent.glob("../../nccl/lib/libnccl.so.*")]
    links.mkdir(exist_ok=True)
    for file in files:
        # cudarc knows only some of the version numbers that a library's name may end in.
        with contextlib.suppress(FileExistsError):
            (links / f"{file.name.partition('.')[0]}.so").symlink_to(file)
    known = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders = [*known, *(str(file.parent.resolve()) for file in files), str(links)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))


def shares(steps: list[Step], device: str) -> float:
    """Returns the seconds that are set aside for those of the steps that run on this device."""
    return sum(step.seconds for step in steps if not step.why_not_on(device))


def run(programs: Path, steps: list[Step], report: Path) -> int:
    """Returns the exit status. The report is whole after each step."""
    deadline = time.monotonic() + BUDGET
    with started_driver() as gpu_type:
        return run_steps(programs, steps, report, deadline, gpu_type)


def run_steps(programs: Path, steps: list[Step], report: Path, deadline: float, gpu_type: str) -> int:
    probe = run_step(PROBE, programs, PROBE.seconds, [])
    outcomes = [probe]
    device = next(iter(re.findall(r"^device: (\S+)$", probe.log, re.MULTILINE)), None)
    named = os.environ.get("GPU_FUTURES_DEVICE", "").strip().lower()
    wants_gpu = not named or named.startswith((gpu_type, "gpu"))
    if gpu_type != "none" and wants_gpu and not (device or "").startswith(f"{gpu_type}:"):
        # The raw claims can still say what is wrong, and no later step may pass on the CPU instead.
        probe.verdict, probe.detail = "FAIL", "the machine has a GPU, and the crate cannot open it"
        device = f"{gpu_type}:{named.partition(':')[2].strip() or 0}"
    if device:
        os.environ["GPU_FUTURES_DEVICE"] = device
    add_to_library_path([Path(file) for file in re.findall(r"^library: (.+)$", probe.log, re.MULTILINE)], programs / "links")
    missing = [name for name in ["NVRTC", "cuBLAS"] if f"{name}: works" not in probe.log]
    machine = describe(programs, device)
    print(f"on {device}", flush=True)
    for index, step in enumerate(steps):
        report.write_text(markdown(machine, outcomes, len(steps) + 1), encoding="utf-8")
        # What earlier steps have saved is shared out, but one hang may not take all of it.
        spare = deadline - time.monotonic() - shares(steps[index + 1 :], device or "")
        if why := step.why_not_on(device or ""):
            outcome = Outcome(step, "skipped", why)
        else:
            outcome = run_step(step, programs, min(spare, 3 * step.seconds), missing)
        outcomes.append(outcome)
        print(f"{outcome.verdict:<8}{outcome.seconds:6.1f} s  {step.name}  {outcome.detail}".rstrip(), flush=True)
    report.write_text(markdown(machine, outcomes, len(steps) + 1), encoding="utf-8")
    print(f"the report is {report}")
    return int(any(outcome.verdict == "FAIL" for outcome in outcomes))


def select(words: list[str]) -> list[Step]:
    words = [word.strip().lower() for word in words]
    for word in words:
        if not any(word in step.name for step in STEPS):
            sys.exit(f"no step's name contains {word!r}; they are: {', '.join(step.name for step in STEPS)}")
    return [step for step in STEPS if not words or any(word in step.name for word in words)]


def report_path(text: str) -> Path:
    if Path(text).is_dir() or not os.access(Path(text).parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return Path(text)


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("steps", nargs="*", metavar="STEP", help="run only the steps whose names contain this")
    made.add_argument("--report", type=report_path, default="qualification.md", metavar="FILE", help="default: %(default)s")
    return made


def main() -> None:
    options = parser(__doc__).parse_args()
    steps = select(options.steps)
    with tempfile.TemporaryDirectory() as programs:
        subprocess.run([sys.executable, "-m", "tarfile", "-e", Path(__file__).with_name(ARCHIVE), programs], check=True)
        sys.exit(run(Path(programs), steps, options.report))


if __name__ == "__main__":
    main()
