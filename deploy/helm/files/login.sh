# Runs what an SSH login asks for, with the container's variables and directory, which sshd drops.
# shellcheck shell=bash

# shellcheck source=/dev/null
source /run/horovod/environment
cd "$PWD" || exit
exec bash -c "${SSH_ORIGINAL_COMMAND:-bash}"
