import os
import sys

from lab.processes import free_port
from pipeline.serve.process import is_listening, tied_to_us
from support import until

# The kernel frees a killed process's memory before its sockets, so a large worker keeps its port for a while.
LARGE_WORKER = """
import socket, sys, time
memory = b"x" * (400 << 20)
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
time.sleep(300)
"""


def test_the_block_ends_only_when_a_worker_that_does_not_write_to_the_log_has_died_too(tmp_path):
    port = free_port()
    command = ["sh", "-c", '"$@" >/dev/null 2>&1 & wait', "sh", sys.executable, "-c", LARGE_WORKER, str(port)]
    with tied_to_us(command, os.environ, tmp_path / "log"):
        until(lambda: is_listening("127.0.0.1", port))
    assert not is_listening("127.0.0.1", port)
