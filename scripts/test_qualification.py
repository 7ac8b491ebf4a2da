#!/usr/bin/env python3
"""Checks that a qualification outlasts programs that hang or crash."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.dont_write_bytecode = True
import qualification  # noqa: E402
from qualification import Step  # noqa: E402

# Answers as a test program does, and has each test do what its name says.
TESTS = """
[ "$1" = --list ] && { printf '%s: test\\n' hangs crashes fails passes; exit; }
shift 2
for test; do
    printf 'test %s ... ' "$test"
    case $test in hangs) sleep 600;; crashes) kill -SEGV $$;; fails) echo FAILED;; *) echo ok;; esac
done
"""
PROGRAMS = {
    "examples/best_device": "echo 'device: cpu:0'",
    "examples/hangs": "sleep 600",
    "examples/crashes": "kill -ABRT $$",
    "tests/mixed": TESTS,
    "benches/figure": "echo 'a | b     2.000  target <= 1.5   MISSED'",
}


def build_library(file, source):
    file.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=source.encode(), check=True)


def qualify(programs, steps, cu_init=100, hip_init=100):
    """Returns the status and the report, on drivers whose `cuInit` and `hipInit` give these answers."""
    qualification.TEST_SECONDS = 2
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(scratch)
        (folder / qualification.BUILD).write_text("a test")
        build_library(folder / "libcuda.so.1", f"int cuInit() {{ return {cu_init}; }}")
        build_library(folder / "libamdhip64.so", f"int hipInit() {{ return {hip_init}; }}")
        for name, script in programs.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=scratch, GPU_FUTURES_DEVICE=""):
            return qualification.run(folder, steps, folder / "report.md"), (folder / "report.md").read_text()


class Qualification(unittest.TestCase):
    def test_every_step_has_its_share_of_the_budget(self) -> None:
        for device in ["cuda:0", "hip:0"]:
            shares = qualification.shares([qualification.PROBE, *qualification.STEPS], device)
            self.assertLessEqual(shares, qualification.BUDGET)

    def test_a_hang_or_a_crash_stops_nothing_else(self) -> None:
        steps = [Step(name, name, "", 0.5 if "hangs" in name else 20) for name in list(PROGRAMS)[1:]]
        status, report = qualify(PROGRAMS, steps)
        self.assertEqual(status, 1)
        for expected in [
            "5 of 5 steps ended: 2 failed, 0 were skipped and 1 were not run to their end. 1 of 1 figures missed",
            "| it ran out of time |",
            "| crashed with SIGABRT |",
            "| 4 tests; hangs (hung); crashes (crashed with SIGSEGV); fails (failed) |",
            r"| a \| b | 2.000 | \<= 1.5 | MISSED |",
        ]:
            self.assertIn(expected, report)

    def test_tests_that_run_out_of_time_have_not_failed(self):
        status, report = qualify(PROGRAMS, [Step("slow", "tests/mixed", "", 0.1)])
        self.assertEqual(status, 0)
        self.assertRegex(report, r"\| slow \| not run \|.*4 tests, 4 not run")

    def test_a_program_that_did_nothing_has_not_passed(self):
        programs = {
            "examples/best_device": "echo 'device: cuda:0'; echo 'cuBLAS: works'",
            "examples/idle": "echo 'skipped: it needs two GPUs'",
            "examples/half": "echo 'skipped a part: it needs two GPUs'",
            "examples/compiles": "echo 'Error: cannot use NVRTC: none was found'; exit 1",
            "examples/multiplies": "echo 'Error: cannot use cuBLAS: it broke'; exit 1",
        }
        _, report = qualify(programs, [Step(name[9:], name, "", 5) for name in list(programs)[1:]])
        for row in ["idle | skipped", "half | pass", "compiles | skipped", "multiplies | FAIL", "skipped a part"]:
            self.assertIn(row, report)

    def test_a_gpu_that_the_crate_cannot_open_fails_and_still_gets_the_claims(self):
        programs = {"examples/best_device": "echo 'device: cpu:0'", "examples/claims": "echo on $GPU_FUTURES_DEVICE"}
        status, report = qualify(programs, [Step("claims", "examples/claims", "", 5, needs_gpu="cuda")], cu_init=0)
        self.assertEqual(status, 1)
        for expected in ["the crate cannot open it", "claims | pass", "on cuda:0"]:
            self.assertIn(expected, report)

    def test_an_amd_gpu_gets_its_own_steps_even_if_the_crate_cannot_open_it(self):
        steps = [
            Step("amd", "examples/any", "", 5, needs_gpu="hip"),
            Step("nvidia", "examples/any", "", 5, needs_gpu="cuda"),
            Step("products", "examples/any", "", 5, skips_hip=True),
        ]
        for opened, expected_status in [("hip:0", 0), ("cpu:0", 1)]:
            programs = {"examples/best_device": f"echo 'device: {opened}'", "examples/any": "echo on $GPU_FUTURES_DEVICE"}
            status, report = qualify(programs, steps, hip_init=0)
            self.assertEqual(status, expected_status)
            for expected in ["amd | pass", "nvidia | skipped", "products | skipped", "on hip:0"]:
                self.assertIn(expected, report)

    def test_later_steps_find_the_libraries_that_the_crate_found(self):
        with tempfile.TemporaryDirectory() as wheels:
            files = [Path(wheels, "nvidia", name) for name in ["cu13/lib/libcublas.so.13", "nccl/lib/libnccl.so.2"]]
            for file in files:
                build_library(file, "int nothing;")
            load = "import ctypes; [ctypes.CDLL(name) for name in ['libcublas.so', 'libcublas.so.13', 'libnccl.so']]"
            programs = {
                "examples/best_device": f"echo 'device: cuda:0'; echo 'library: {files[0]}'",
                "examples/loads": f'{sys.executable} -c "{load}"',
            }
            self.assertEqual(qualify(programs, [Step("loads", "examples/loads", "", 5)])[0], 0)


if __name__ == "__main__":
    unittest.main()
