"""The installed man page and completions, through the real man, bash, zsh and fish."""

import os
import pty
import re
import select
import shlex
import subprocess
from pathlib import Path

import pytest
from doc_snippets import snippets
from launcher_harness import HANG_GUARD, HOROVODRUN, run

PREFIX = Path(HOROVODRUN).parents[1]
VARIABLES = {"PREFIX": str(PREFIX), "PATH": f"{PREFIX}/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}

# What is typed before Tab, and what its last word becomes.
COMPLETIONS = {
    "--dry-": "--dry-run",
    "-np 2 -prefix": "-prefix-timestamp",
    "--bind-to nu": "numa",
    "--log-level=DE": "--log-level=DEBUG",
    "--hostfile hos": "hosts.txt",
    "--hostfile=hos": "--hostfile=hosts.txt",
    "--output-filename lo": "logs",
    "--network-interfaces ib0,l": "ib0,lo",
    "-np hos": "hos",
    "-np 2 horovodr": "horovodrun",
    "-np=2 horovodr": "horovodrun",
    "--verbose -H me@a:2,b:2 --dry-": "--dry-run",
    "--blacklist-cooldown-range 1 9 --dry-": "--dry-run",
    "-np 2 -- LR=0.1 horovodr": "horovodrun",
    "-np 2 cat hos": "hosts.txt",
    "-np 2 cat --dry-": "--dry-",
    "--mpi-args '-x A' --dry-": "--dry-run",
}


@pytest.fixture(scope="module")
def help_text():
    return run("--help").stdout.decode()


@pytest.fixture(scope="module")
def option_names(help_text):
    heads = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)?)", help_text, re.MULTILINE)
    names = {name for head in heads for name in head.split(", ")}
    assert {"-np", "--num-proc", "--help"} < names
    return names


@pytest.fixture
def in_folder(tmp_path):
    for name in ("hosts.txt", "lock"):
        (tmp_path / name).touch()
    (tmp_path / "logs").mkdir()
    return {"cwd": tmp_path, "env": {**VARIABLES, "HOME": str(tmp_path), "TERM": "dumb"}}


def start_up(shell):
    (snippet,) = snippets("reference/horovodrun.md", shell)
    return snippet


def type_into(command, lines, options):
    """Types each line at a prompt of its own, and returns what the shell has shown after it."""
    terminal, device = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)

    def answer_to(line):
        os.write(terminal, f"{line}\n".encode())
        shown = b""
        while b"<prompt>" not in shown:
            assert select.select([terminal], [], [], HANG_GUARD)[0], shown
            shown += os.read(terminal, 65536)
        return shown.decode()

    with subprocess.Popen(["setsid", "--ctty", *command], **streams, **options) as shell:
        try:
            answer_to("PS1='<pro''mpt>'")
            return [answer_to(line) for line in lines]
        finally:
            shell.kill()
            os.close(terminal)
            os.close(device)


def ask_fish(lines, options):
    questions = "".join(f"complete -C {shlex.quote(line)}; echo ==\n" for line in lines)
    command = ["fish", "--no-config", "-c", start_up("fish") + questions]
    result = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    assert result.stderr == ""
    answers = result.stdout.split("==\n")[:-1]
    return [[line.split("\t")[0] for line in answer.splitlines()] for answer in answers]


@pytest.mark.parametrize("command", [["bash", "--norc"], ["zsh", "-f"]], ids=["bash", "zsh"])
def test_tab_completes_options_values_and_the_command(command, in_folder):
    preparation = [
        "; ".join(start_up(command[0]).splitlines()),
        "horovodrun() { printf '<got %s>' \"$@\"; echo; }",
    ]
    lines = [f"horovodrun {typed}\t" for typed in COMPLETIONS]
    shown = type_into(command, preparation + lines, in_folder)[len(preparation) :]
    last_words = [re.findall("<got (.*?)>", each)[-1].rstrip("/") for each in shown]
    assert dict(zip(COMPLETIONS, last_words)) == COMPLETIONS


def test_fish_completes_options_values_and_the_command(in_folder):
    answers = ask_fish([f"horovodrun {typed}" for typed in COMPLETIONS], in_folder)
    for (typed, expected), offers in zip(COMPLETIONS.items(), answers):
        assert (offers or typed.split())[0 if offers else -1].rstrip("/") == expected, typed


def test_each_shell_offers_every_option_of_the_help(option_names, in_folder):
    listing = "COMP_LINE='horovodrun -' COMP_POINT=12 COMP_WORDS=(horovodrun -) COMP_CWORD=1\n"
    listing += '_horovodrun horovodrun -; echo "${COMPREPLY[@]}"'
    by_bash = subprocess.check_output(["bash", "-uc", start_up("bash") + listing], **in_folder)
    assert set(by_bash.decode().split()) == option_names

    (by_fish,) = ask_fish(["horovodrun -"], in_folder)
    assert {name.rstrip("=") for name in by_fish} == option_names

    preparation = "; ".join([*start_up("zsh").splitlines(), "stty rows 500 cols 200; LISTMAX=500"])
    lines = [preparation, "unsetopt always_last_prompt; horovodrun() { :; }", "horovodrun -\t"]
    by_zsh = type_into(["zsh", "-f"], lines, in_folder)[-1]
    assert option_names <= set(by_zsh.split())


def test_man_finds_the_page_which_has_all_that_the_help_says_of_options(help_text):
    result = subprocess.run(
        ["man", "--warnings=w", "horovodrun"],
        env={**VARIABLES, "MANWIDTH": "200"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr == ""
    page = " ".join(result.stdout.split())
    entries = re.findall(r"^  -.*(?:\n   .*)*", help_text, re.MULTILINE)
    assert len(entries) > 50
    for entry in entries:
        assert " ".join(entry.split()) in page
    assert "--log-hide-timestamp Deprecated: use --log-without-timestamp." in page
    assert " ".join(help_text.partition("Exit status:")[2].split()) in page
