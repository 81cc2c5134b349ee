import re
import socket

import jax
import pytest

from examples.train_on_a_mesh import main, train
from tests.support.processes import run_two

# By itself, gloo would listen on the address of the host's name.
ON_LOOPBACK = """
import functools, jaxlib._jax as runtime
from examples.train_on_a_mesh import main
gloo = runtime.make_gloo_tcp_collectives
runtime.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
main()
"""


def test_two_processes_reach_the_losses_of_one_device():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    arguments = f"--sequence 4 --tensor 2 --length 32 --steps 5 --coordinator 127.0.0.1:{port}"
    output, _ = run_two(
        *("-c", ON_LOOPBACK, *arguments.split(), "--processes", 2, "--process-id"),
        JAX_NUM_CPU_DEVICES="4",
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    )
    with jax.default_matmul_precision("highest"):
        wanted = train(1, 1, 1, length=32, steps=5)
    assert [float(x) for x in re.findall(r"loss (\S+)", output)] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--tensor 3", "--tensor must divide 4"), ("--data 8 --sequence 64", "has 512 devices")],
)
def test_a_mesh_that_does_not_fit(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err
