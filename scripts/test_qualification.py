#!/usr/bin/env python3
"""Checks that a qualification outlasts programs that hang or crash."""

import contextlib
import io
import sys
import tempfile
import unittest
from pathlib import Path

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


class Qualification(unittest.TestCase):
    def test_every_step_has_its_share_of_the_budget(self) -> None:
        shares = sum(step.seconds for step in [qualification.PROBE, *qualification.STEPS])
        self.assertLessEqual(shares, qualification.BUDGET)

    def test_a_hang_or_a_crash_stops_nothing_else(self) -> None:
        qualification.TEST_SECONDS = 2
        steps = [Step(name, name, "", 0.5 if "hangs" in name else 20) for name in list(PROGRAMS)[1:]]
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            folder = Path(scratch)
            (folder / qualification.BUILD).write_text("a test")
            for name, script in PROGRAMS.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(f"#!/bin/sh\n{script}\n")
                (folder / name).chmod(0o755)
            self.assertEqual(qualification.run(folder, steps, folder / "report.md"), 1)
            report = (folder / "report.md").read_text()
        for expected in [
            "5 of 5 steps ended, and 3 failed. 1 of 1 figures missed",
            "| timed out |",
            "| crashed with SIGABRT |",
            "| 4 tests; hangs (timed out); crashes (crashed with SIGSEGV); fails (failed) |",
            r"| a \| b | 2.000 | \<= 1.5 | MISSED |",
        ]:
            self.assertIn(expected, report)


if __name__ == "__main__":
    unittest.main()
