"""Only a job's own user can ask for its status."""

import json

# Asks as `horovodrun --status` does, but without its own check of the other end.
ASK_DIRECTLY = """
import re, socket
(name,) = set(re.findall(r"@(hvd-status-\\S+)", open("/proc/net/unix").read()))
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("\\0" + name)
    try:
        connection.sendall(bytes(4))
        print(b"sleep" in connection.recv(4096))
    except ConnectionError:
        print(False)
"""

# Listens under a name like that of the user's launcher.
POSE = """
import re, socket, time
(name,) = set(re.findall(r"@(hvd-status-\\S+)", open("/proc/net/unix").read()))
listener = socket.socket(socket.AF_UNIX)
listener.bind("\\0" + name + "0")
listener.listen()
print(flush=True)
time.sleep(300)
"""


def test_another_user_can_neither_ask_a_launcher_nor_pose_as_one(two_hosts):
    host = two_hosts[0]
    with host.started("horovodrun", "-np", "1", "sh", "-c", "echo; exec sleep 300") as launcher:
        launcher.stdout.readline()
        assert host.check("python", "-c", ASK_DIRECTLY) == "True\n"
        assert host.check("python", "-c", ASK_DIRECTLY, other_user=True) == "False\n"
        refused = host.run("horovodrun", "--status", other_user=True)
        assert (refused.returncode, refused.stdout) == (1, "")

        with host.started("python", "-c", POSE, other_user=True) as impostor:
            impostor.stdout.readline()
            assert len(json.loads(host.check("horovodrun", "--status", "--json"))["jobs"]) == 1
