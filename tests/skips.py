"""The skips that a machine may have. With `--strict-skips`, any other fails the run."""

import os
import re

# A machine that runs the checks need have no GPU and no CUDA toolkit. `transformers` is the reference of GPU tests.
_KERNELS = re.compile(
    r"needs a GPU|needs a Hopper GPU and nvcc|needs nvcc|there is no CUDA GPU|.* is not a Hopper GPU"
    r"|nvcc is neither on PATH .*|Triton interprets only where there is no GPU|could not import 'transformers'.*"
    r"|the kernel does not take this op.*",
    re.DOTALL,
)
_DATA = re.compile(r".*FABRICSIM_DATA.*|needs the (publishers' files|public .*|folder of public measurements)")


def is_expected(test, reason):
    if test.startswith("tests/kernels/") and _KERNELS.fullmatch(reason):
        return True
    return not os.environ.get("FABRICSIM_DATA") and bool(_DATA.fullmatch(reason))


class StrictSkips:
    def __init__(self):
        self.unexpected = []

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not is_expected(report.nodeid, reason):
                self.unexpected.append(f"{report.nodeid}: {reason}")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.unexpected and not session.exitstatus:
            session.exitstatus = 1

    def pytest_terminal_summary(self, terminalreporter):
        if self.unexpected:
            terminalreporter.section("skips that tests/skips.py does not expect", red=True)
            for line in dict.fromkeys(self.unexpected):
                terminalreporter.line(line)
