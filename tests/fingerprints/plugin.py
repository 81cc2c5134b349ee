"""Records the kernels whose tests pytest has just seen pass: `-p tests.fingerprints.plugin`.

A call is recorded if all tests in each of its files ran and none failed. Only those that need the
card to themselves, or no GPU at all, may be left out. `--mosaic` records only the Mosaic calls, and
leaves out the cases for the other implementations.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter

import pytest

from tests.fingerprints import record

OPTIONAL = ("large", "cards", "plugin")  # Markers.


class Selection:
    """Tells each test how many its file has, unless some of them were left out."""

    def __init__(self, config):
        self.partial = {
            (config.invocation_params.dir / x.split("::")[0]).resolve()
            for x in config.args
            if "::" in x
        }

    def pytest_collection_modifyitems(self, config, items):
        if config.getoption("mosaic"):
            items[:] = [x for x in items if not is_for_another(x)]

    def pytest_deselected(self, items):
        self.partial |= {x.path for x in items if not any(map(x.get_closest_marker, OPTIONAL))}

    def pytest_collection_finish(self, session):
        counts = Counter(item.path for item in session.items)
        for item in session.items:
            if item.path not in self.partial:
                item.user_properties.append(("tests_in_file", counts[item.path]))


def is_for_another(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return bool({x for x in given if isinstance(x, str)} & {"xla", "triton"})


class Recorder:
    """Takes the fingerprints in another process, while the tests run."""

    def __init__(self):
        self.reports, self.printed = {}, tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "tests.fingerprints", "--json"]
        self.process = subprocess.Popen(
            command, stdout=self.printed, cwd=record.VERIFIED.parents[2]
        )

    def pytest_runtest_logreport(self, report):
        self.reports.setdefault(report.nodeid.split("::")[0], []).append(report)

    def pytest_terminal_summary(self, terminalreporter, config):
        if self.process.wait():
            terminalreporter.write_line("No kernel was recorded, since not all of them lower.")
            return
        self.printed.seek(0)
        passed = {file for file, reports in self.reports.items() if has_passed(reports)}
        for line in save(json.load(self.printed), passed, config.getoption("mosaic")):
            terminalreporter.write_line(line)


def has_passed(reports):
    finished = {x.nodeid for x in reports if x.when == "teardown"}
    return (
        len(finished) == dict(reports[0].user_properties).get("tests_in_file")
        and not any(x.failed for x in reports)
        and any(x.passed and x.when == "call" for x in reports)
    )


def save(entries, passed, only_mosaic):
    """Updates the record, and yields what there is to say about that."""
    import jax

    known, verified = record.known(record.VERIFIED), {}
    for call, (tests, fingerprints) in entries.items():
        was_left_out = only_mosaic and "mosaic" not in call
        missing = set(tests) if was_left_out else set(tests) - passed
        if missing and not known.issuperset(fingerprints):
            yield f"Still unverified: {call}, which needs all of {' '.join(sorted(missing))}"
        else:
            verified[call] = list(fingerprints)
    if verified:
        record.update(record.VERIFIED, verified | {"jax": [jax.__version__]}, entries.__contains__)
    yield f"{len(verified)} of {len(entries)} calls are verified in {record.VERIFIED}"


def pytest_addoption(parser):
    parser.addoption("--mosaic", action="store_true", help="verify only the Mosaic kernels")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    from tests.support import HAS_HOPPER  # Only now, since conftest.py sets JAX up.

    if not HAS_HOPPER:
        raise pytest.UsageError("kernels can be verified only on an H100 or H200")
    if config.getoption("lf", False):
        raise pytest.UsageError("--last-failed leaves out tests that verify the kernels")
    config.pluginmanager.register(Selection(config))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())
