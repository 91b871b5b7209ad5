"""Real processes without the seconds that each would spend on importing torch.

During the tests, `sys.executable` is a stand-in for Python. Given a script or a module of ours, it sends its
arguments, environment, folder, limits and standard streams to a server that has imported the libraries, and the server
forks. The stand-in passes signals on to the fork and ends as the fork does. Killing the stand-in kills the fork.
Any other command line, such as `-c` or `-X`, starts a fresh interpreter.

A fork differs from a fresh process in that its id and parent are not the stand-in's, all forks hash strings alike, and
it misses variables that libraries read on import. `start(..., fresh=True)` is for tests where that matters.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import runpy
import select
import shlex
import signal
import socket
import sys
import threading

PRELOADED = [
    "jsonargparse",
    "lightning",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "matplotlib.figure",
    "pandas",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.utils.tensorboard",
    "typer",
]
SIGNALS = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


@contextlib.contextmanager
def stand_in_for_python():
    """Start a server, and give the path of its stand-in. The server imports nothing until its first request."""
    import subprocess  # Here, so that the stand-in starts sooner.
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory() as folder:
        program, address = Path(folder, "python"), f"{folder}/socket"
        command = shlex.join([sys.executable, "-I", "-S", __file__, "request", address])
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o700)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, "serve", str(listener.fileno()), program],
                env={**os.environ, "OMP_NUM_THREADS": "1", "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"},
                pass_fds=[listener.fileno()],
                start_new_session=True,
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            )
        with server:
            try:
                yield str(program)
            finally:
                os.killpg(server.pid, signal.SIGKILL)  # With any forks that a failed test left.


def request(address, *arguments):
    """Have the server run the command line, and end as it ends. Return if it needs a fresh interpreter."""
    is_script = bool(arguments) and os.path.isfile(arguments[0])  # noqa: PTH113
    if not (is_script or " ".join(arguments[:2]).startswith("-m icl_lightning.")) or any(map(os.isatty, range(3))):
        return
    ignored = [number for number in SIGNALS if signal.getsignal(number) == signal.SIG_IGN]
    limits = {limit: resource.getrlimit(limit) for limit in LIMITS}
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as replies:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(pickle.dumps((arguments, dict(os.environ), os.getcwd(), ignored, limits)))  # noqa: PTH109
        if not (pid := int(replies.readline())):
            return
        for number in SIGNALS:
            signal.signal(number, lambda number, _: send_signal(pid, number))
        status = int(replies.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def send_signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def serve(listener):
    """Fork for each request, and return its connection in the child. Exit when the tests close standard input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        gc.disable()
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()  # Or each fork would copy the memory that a collection visits.
        gc.enable()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(connection, pid):
    """Report the fork's id and then its status. Kill it if the stand-in goes first."""

    def kill_on_hang_up():
        with contextlib.suppress(OSError):
            connection.recv(1)
        send_signal(pid, signal.SIGKILL)

    try:
        watcher = threading.Thread(target=kill_on_hang_up)
        watcher.start()
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % pid)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def read_at_start(environment):
    """The variables that a running interpreter cannot take up."""
    names = {name for name in environment if name.startswith(("PYTHON", "LANG", "LC_"))}
    return {name: environment[name] for name in names - {"PYTHONSAFEPATH", "PYTHONPATH"}}


def run_request(connection):
    """Become the process that the stand-in was asked to be."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as file:
        arguments, environment, folder, ignored, limits = pickle.load(file)
    if read_at_start(environment) != read_at_start(os.environ):
        connection.sendall(b"0\n")
        os._exit(0)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        supervise(connection, pid)

    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for limit, values in limits.items():
        if values != resource.getrlimit(limit):
            resource.setrlimit(limit, values)
    for number in SIGNALS:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in ignored else default)
    repeat_what_imports_did()

    is_module = arguments[0] == "-m"
    sys.path[:0] = map(os.path.abspath, filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    if "PYTHONSAFEPATH" not in environment:
        sys.path.insert(0, folder if is_module else os.path.dirname(os.path.realpath(arguments[0])))  # noqa: PTH120
    sys.argv = list(arguments[is_module:])
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def repeat_what_imports_did():
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    np.random.seed()
    torch.default_generator.seed()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        sys.executable = sys.argv[3]
        run_request(serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        request(*sys.argv[2:])
        os.execv(sys.executable, [sys.executable, *sys.argv[3:]])
