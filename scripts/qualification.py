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
from dataclasses import dataclass, field
from pathlib import Path

ARCHIVE = "programs.tar.xz"
BUILD = "build.txt"
# The seconds of a whole run. The rest of 8 minutes is for unpacking, and for killing what hangs.
BUDGET = 465.0
# A test that has not ended after this many seconds is killed, and the next one goes on.
TEST_SECONDS = 25.0

FIGURE = re.compile(r"^ *(.+?) +(\S+)  target ([<>]= \S+) +(met|MISSED)$", re.MULTILINE)
TEST = re.compile(r"^test (\S+) \.\.\. (\w*)", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    name: str
    program: str
    arguments: str
    # Its share of the budget, which it gets even if every step before it hangs.
    seconds: float
    needs_gpu: bool = False
    # Its tests check guesses at the worst, so a driver that fails them is a better one.
    may_differ: bool = False


def example(name: str, arguments: str = "", seconds: float = 4) -> Step:
    return Step(f"example {name} {arguments}".strip(), f"examples/{name}", arguments, seconds)


def bench(name: str, section: str, seconds: float) -> Step:
    return Step(f"bench {name} {section}".strip(), f"benches/{name}", f"--short {section}", seconds)


PROBE = Step("device", "examples/best_device", "", 15)
# The most important come first.
STEPS = [
    Step("driver claims", "tests/driver", "claims:: --skip assumed", 45, needs_gpu=True),
    Step("driver printf", "tests/driver", "printf::output_comes", 10, needs_gpu=True),
    Step("suite", "tests/suite", "--skip headers:: --skip includes:: --skip modules::", 85),
    Step("suite modules and headers", "tests/suite", "headers:: includes:: modules::", 20),
    Step("cudarc interop", "tests/interop", "", 15, needs_gpu=True),
    Step("driver assumptions", "tests/driver", "claims::assumed", 20, needs_gpu=True, may_differ=True),
    Step("generate kernels", "tests/serving", "kernels::", 8),
    example("pipeline", seconds=8),
    example("serve", "--demo --clients 32", 8),
    *map(example, ["await_event", "join_streams", "timing", "cudarc_interop", "random", "program", "remote"]),
    example("all_reduce", seconds=6),
    bench("waits", "latency", 30),
    bench("waits", "fan-out", 12),
    bench("waits", "launches", 6),
    bench("waits", "idle", 7),
    bench("waits", "timers", 6),
    bench("waits", "busy", 4),
    bench("waits", "functions", 3),
    bench("serving", "", 22),
    bench("copies", "", 12),
    bench("builtins", "", 15),
    bench("programs", "", 15),
    bench("host", "", 10),
    bench("scaling", "", 5),
    bench("remote", "", 10),
    Step("remote tests", "tests/remote", "", 15),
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
            failure = "timed out"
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


def run_program(step: Step, program: str, seconds: float) -> Outcome:
    ended = execute([program, *step.arguments.split()], seconds)
    return Outcome(step, "FAIL" if ended.failure else "pass", ended.failure, ended.stdout + ended.stderr)


def run_tests(step: Step, program: str, seconds: float) -> Outcome:
    """Runs tests one at a time. After a hang or a crash, a new process takes up the rest."""
    deadline = time.monotonic() + seconds
    listed = execute([program, "--list", *step.arguments.split()], seconds)
    left = re.findall(r"^(\S+): test$", listed.stdout, re.MULTILINE)
    if not left:
        return Outcome(step, "FAIL", f"no tests were listed: {listed.failure}", listed.stderr)
    total, failed, log, skipped = len(left), [], "", []
    while left and (rest := deadline - time.monotonic()) > 0:
        ended = execute([program, "--test-threads=1", "--exact", *left], rest, TEST_SECONDS)
        # A failed test's output may repeat the lines of its own child process.
        verdicts = dict(reversed(TEST.findall(ended.stdout)))
        failures = [
            f"{name} ({'failed' if verdicts[name] else ended.failure})"
            for name in left
            if verdicts.get(name, "ok") not in ("ok", "ignored")
        ]
        if ended.failure and not failures:
            failures = [f"the process ({ended.failure})"]
        failed += failures
        skipped += re.findall(r"^skipped (.+)$", ended.stderr, re.MULTILINE)
        log += ended.stdout.partition("\nfailures:\n")[2] + ended.stderr if failures else ""
        left = [name for name in left if name not in verdicts]
        if not verdicts:
            break
    counts = {"tests": total, "skipped": len(skipped), "not run": len(left)}
    detail = "; ".join([", ".join(f"{count} {what}" for what, count in counts.items() if count), *failed])
    has_differed = step.may_differ and not left
    verdict = "pass" if not (failed or left) else "differs" if has_differed else "FAIL"
    return Outcome(step, verdict, detail, log, skipped=skipped)


def run_step(step: Step, programs: Path, seconds: float) -> Outcome:
    start, runner = time.monotonic(), run_tests if step.program.startswith("tests/") else run_program
    outcome = runner(step, str(programs / step.program), seconds)
    outcome.seconds = time.monotonic() - start
    return outcome


def table(rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        return re.sub(r"([\\|`*<\[])", r"\\\1", text).replace("\n", "; ")

    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def markdown(machine: list[list[str]], outcomes: list[Outcome], planned: int) -> str:
    failures = sum(outcome.verdict == "FAIL" for outcome in outcomes)
    steps = [[o.step.name, o.verdict, f"{o.seconds:.1f}", o.detail] for o in outcomes]
    figures = [[o.step.name, *figure] for o in outcomes for figure in FIGURE.findall(o.log)]
    missed = sum(figure[-1] == "MISSED" for figure in figures)
    parts = [
        "# Qualification of gpu-futures",
        f"{len(outcomes)} of {planned} steps ended, and {failures} failed. {missed} of {len(figures)} figures missed their targets.",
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
    if os.environ.get("GPU_FUTURES_STAND_IN"):
        gpus = "none: this is the stand-in driver, and its figures mean nothing"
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


def run(programs: Path, steps: list[Step], report: Path) -> int:
    """Returns the exit status. The report is whole after each step."""
    deadline = time.monotonic() + BUDGET
    outcomes = [run_step(PROBE, programs, PROBE.seconds)]
    device = next(iter(re.findall(r"^device: (\S+)$", outcomes[0].log, re.MULTILINE)), None)
    if device:
        os.environ["GPU_FUTURES_DEVICE"] = device
    machine = describe(programs, device)
    print(f"on {device}", flush=True)
    for index, step in enumerate(steps):
        report.write_text(markdown(machine, outcomes, len(steps) + 1), encoding="utf-8")
        # What earlier steps have saved is shared out, but one hang may not take all of it.
        spare = deadline - time.monotonic() - sum(later.seconds for later in steps[index + 1 :])
        if step.needs_gpu and not (device or "").startswith("cuda:"):
            outcome = Outcome(step, "skipped", "it needs a GPU")
        else:
            outcome = run_step(step, programs, min(spare, 3 * step.seconds))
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
