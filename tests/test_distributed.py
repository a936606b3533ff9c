"""The data-parallel example, as two real processes on loopback and as one."""

import contextlib
import ipaddress
import os
import re
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "data_parallel.py"
STEPS = "--steps=30"
TIMEOUT = 240  # Seconds, for all processes together.


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def coordinator():
    """A free port on loopback, if the collectives will stay on loopback too.

    Gloo listens on the address of the host's name, and JAX has no public option for another.
    """
    name = socket.gethostname()
    try:
        found = {info[4][0] for info in socket.getaddrinfo(name, None)}
    except socket.gaierror:
        found = set()
    if not found or not all(ipaddress.ip_address(address).is_loopback for address in found):
        pytest.skip(f"the host name {name!r} resolves to {sorted(found)}, not to loopback alone")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def environment():
    """One CPU device, and no inherited proxy or JAX setting."""
    kept = {k: v for k, v in os.environ.items() if not re.search("(?i)_proxy|^jax_|^xla_", k)}
    return kept | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "PYTHONPATH": str(ROOT),
    }


def run_together(folder, flags):
    """Run one process for each list of flags, and return the params and the log of each."""
    stems = [folder / str(index) for index in range(len(flags))]
    children = []
    with contextlib.ExitStack() as stack:
        for stem, own in zip(stems, flags, strict=True):
            child = subprocess.Popen(
                [sys.executable, EXAMPLE, STEPS, f"--output={stem}.npz", *own],
                env=environment(),
                stdout=stack.enter_context(stem.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append(child)
        # Stop at the first failure, since the others would wait for the one that died.
        deadline = time.monotonic() + TIMEOUT
        while None in (codes := [child.poll() for child in children]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    logs = [stem.read_text() for stem in stems]
    assert all(code == 0 for code in codes), "\n".join([f"exit codes {codes}", *logs])
    return [read_params(f"{stem}.npz") for stem in stems], logs


def read_params(path):
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.slow
def test_two_processes_end_with_the_params_of_one(example, coordinator, tmp_path):
    cluster = [f"--coordinator={coordinator}", "--num-processes=2"]
    flags = [[*cluster, f"--process-id={index}"] for index in range(2)]
    (first, second), logs = run_together(tmp_path, flags)
    example["main"]([STEPS, f"--output={tmp_path / 'alone.npz'}"])
    alone = read_params(tmp_path / "alone.npz")
    initial = example["named_arrays"](example["train"](0))

    assert "rows 0 to 15 " in logs[0]
    assert "rows 16 to 31 " in logs[1]
    assert first.keys() == second.keys() == alone.keys() == initial.keys()
    for name, start in initial.items():
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
        np.testing.assert_allclose(first[name], alone[name], rtol=0, atol=1e-5, err_msg=name)
        assert np.abs(first[name] - start).max() > 1e-3, name
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", logs[0])]
    assert losses[-1] < losses[0] / 2


def test_incomplete_cluster_flags_are_refused(example, capsys):
    with pytest.raises(SystemExit):
        example["main"](["--num-processes=2", "--process-id=0"])
    assert "expected all or none of --coordinator" in capsys.readouterr().err
