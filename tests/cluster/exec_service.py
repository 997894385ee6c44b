"""Stands in for kubectl exec and pbs_tmrsh: a program on one host that runs a command on another.

As with those, a service outside the hosts starts the command, with no shell and none of the
caller's environment, and the command outlives its caller.
"""

import contextlib
import json
import socket
import socketserver
import subprocess
import sys
import threading

from lab import HOME

_SOCKET = "/tmp/exec.socket"
_CLIENT = f"""\
#!{sys.executable} -S
import json, socket, sys
service = socket.socket(socket.AF_UNIX)
service.connect("{_SOCKET}")
socket.send_fds(service, [json.dumps(sys.argv).encode()], [0, 1, 2])
sys.exit(service.recv(1)[0])
"""

KUBECTL = f"{HOME}/kubectl"  # kubectl exec HOST -- WORD...; it relays no input.
PBS_TMRSH = f"{HOME}/pbs_tmrsh"  # pbs_tmrsh HOST WORD...; it relays no stream at all.


@contextlib.contextmanager
def exec_service(hosts):
    """Installs the two programs on the first host."""
    by_name = {host.name: host for host in hosts}

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            request, fds, _, _ = socket.recv_fds(self.request, 1 << 16, 3)
            program, *words = json.loads(request)
            streams = [subprocess.DEVNULL] * 3
            if program == KUBECTL:
                streams[1:] = fds[1:]
                words = [words[words.index("--") - 1], *words[words.index("--") + 1 :]]
            command = subprocess.Popen(
                **by_name[words[0]].command(*words[1:], cwd="/"),
                **dict(zip(["stdin", "stdout", "stderr"], streams)),
            )
            for fd in fds:
                socket.close(fd)
            with contextlib.suppress(BrokenPipeError):
                self.request.send(bytes([command.wait() % 256]))

    first = hosts[0]
    for program in KUBECTL, PBS_TMRSH:
        first.write(program, _CLIENT, 0o755)
    with socketserver.ThreadingUnixStreamServer(str(first.path(_SOCKET)), Handler) as server:
        server.daemon_threads = True
        first.path(_SOCKET).chmod(0o666)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield
        finally:
            server.shutdown()
            first.path(_SOCKET).unlink()
