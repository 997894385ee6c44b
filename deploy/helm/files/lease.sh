# Runs on a worker for as long as the driver stays connected, and relays between it and worker.sh.
# shellcheck shell=bash

echo claimed >/run/horovod/to-worker
read -r _ _ own_address _ <<<"$SSH_CONNECTION"
echo "$own_address"
cat /run/horovod/to-driver &
# The driver sends nothing, so `cat` exits when the connection closes, however the driver ends.
cat
echo released >/run/horovod/to-worker
