"""The Python stacks that a rank prints when it is asked."""

import re
import subprocess
import sys
import textwrap

import pytest
from launcher_harness import hear, run, started
from own_job import clean_environment, python, run_command

# Takes the library's place as the caller of the stack printer, to ask at chosen moments.
REQUESTS_IN_C = """\
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static void (*printer)(int fd);

/* Clearing is ignored, since a request may have begun just before. */
int32_t hvd_set_stack_printer(void (*print)(int fd)) {
  if (print != NULL) printer = print;
  return 0;
}

static pthread_t start(void* (*work)(void*), void* context) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread = 0;
  pthread_create(&thread, NULL, work, context);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return thread;
}

static void* ask_once(void* fd) {
  printer(*(int*)fd);
  return NULL;
}

static void* ask_for_ever(void* unused) {
  const int fd = memfd_create("stacks", MFD_CLOEXEC);
  while (lseek(fd, 0, SEEK_SET) == 0) printer(fd);
  return unused;
}

void ask(int fd) { pthread_join(start(ask_once, &fd), NULL); }

void keep_asking(void) { pthread_detach(start(ask_for_ever, NULL)); }
"""

# `released` lets go of the GIL during a call, and `held` does not.
PRELUDE = """\
import ctypes, os, signal, sys, threading
released, held = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL), ctypes.PyDLL(sys.argv[1])
from horovod.common.life_cycle import init
init()
"""


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    library = tmp_path_factory.mktemp("stacks") / "requests.so"
    source = library.with_suffix(".c")
    source.write_text(REQUESTS_IN_C)
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)

    def run_alone(program):
        result = run_command([sys.executable, "-c", PRELUDE + textwrap.dedent(program), library])
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run_alone


@pytest.mark.parametrize("gil", ["released", "held"])
def test_every_thread_is_shown_whether_or_not_the_gil_can_be_had(output_of, gil):
    output = output_of(f"""
        def load_data():
            has_started.set()
            threading.Event().wait()

        def train():
            {gil}.ask(1)

        signal.signal(signal.SIGCHLD, lambda *_: sys.exit("disturbed"))
        has_started = threading.Event()
        threading.Thread(target=load_data, name="loader", daemon=True).start()
        has_started.wait()
        train()
    """)
    assert re.search(r'"<string>", line 11 in train\n.*line 17 in <module>\n', output), output
    assert " in load_data\n" in output
    assert output.count("most recent call first") >= 2
    assert ("Thread loader" if gil == "released" else "holding the GIL") in output


def test_requests_disturb_neither_forks_nor_the_exit(output_of):
    program = """
        import warnings
        warnings.simplefilter("ignore")  # Newer Pythons warn of a fork among threads.
        released.keep_asking()
        for _ in range(10):
            if os.fork() == 0:
                sys.exit(7)
            print(os.wait()[1] >> 8, end="", flush=True)
    """
    assert [output_of(program) for _ in range(3)] == ["7" * 10] * 3


def test_the_launcher_gets_the_stack_of_a_rank_that_never_lets_go_of_the_gil():
    program = python("""
        import ctypes

        def hold_the_gil():
            ctypes.PyDLL(None).system(b"echo ready; exec sleep 600")

        def wait_for_peer():
            print("ready")
            barrier()

        init()
        wait_for_peer() if rank() == 0 else hold_the_gil()
    """)
    with started("-np", "2", *program, env=clean_environment()) as launcher:
        hear(launcher, 2)
        status = run("--status", "--stacks", "--pid", str(launcher.pid)).stdout.decode()
    assert re.search(r"in wait_for_peer\n.*holding the GIL.*in hold_the_gil\n", status, re.DOTALL)
