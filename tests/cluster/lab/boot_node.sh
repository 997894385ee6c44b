#!/usr/bin/env bash
# Runs containerd and the kubelet on a host of the test cluster, so that they change nothing outside.
# It starts in the node's cgroups, and in mount and cgroup namespaces of its own.
set -euo pipefail
tools=$1 store=$2 kubelet=$3 address=$4
node=/run/node

# Show the node's cgroups as the roots. The host's sysfs hides the machine's, so two are unmounted.
mapfile -t controllers < <(cut -d : -f 2 /proc/self/cgroup | grep .)
umount --lazy /sys
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
if ((${#controllers[@]} > 0)); then
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for names in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/${names#name=}"
    mount -t cgroup -o "${names/#name=/none,name=}" cgroup "/sys/fs/cgroup/${names#name=}"
  done
else
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # In version 2, a cgroup whose children have controllers can hold no process.
  mkdir /sys/fs/cgroup/daemons
  echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
fi

# Only the network's settings are the node's own. The kubelet insists on some of the others, so it
# is shown files that have the values that it wants.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done

mount -t overlay -o "lowerdir=$tools/usr:/usr" overlay /usr
for folder in /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /

# The nodes share the unpacked images, and each has its own copy of containerd's databases.
cd "$store"
find . -mindepth 1 \( -path '*/snapshots/*' -o -path '*/sha256/*' \) -prune \
  -exec ln -s "$store/{}" "/var/lib/{}" \; -o -type d -exec mkdir "/var/lib/{}" \; \
  -o -exec cp {} "/var/lib/{}" \;
cd /

containerd --config $node/containerd.toml &>$node/containerd.log &
until ctr --timeout 1s version &>/dev/null; do kill -0 $!; done
exec "$kubelet" --config $node/kubelet.json --kubeconfig /run/lab/shared/kubeconfig \
  --node-ip "$address" &>$node/kubelet.log
