#!/usr/bin/env bash
# The first process of a host's namespaces. When its input closes it exits, and the kernel then ends
# every other process of the host.
set -euo pipefail
name=$1 state=$2 checkout=$3 home=$4 software=("${@:5}")

bind() { mkdir -p "$2" && mount --no-canonicalize --rbind "$1" "$2"; }
hide() { mount -t tmpfs -o "mode=$2" tmpfs "$1"; }

# These may lie under something that is about to be hidden.
exec {state_fd}<"$state" {checkout_fd}<"$checkout" {cgroup_fd}</sys/fs/cgroup
cd /
hostname "$name"
ip link set lo up

# A new sysfs shows this host's network interfaces.
mount -t sysfs sysfs /sys
bind "/proc/self/fd/$cgroup_fd" /sys/fs/cgroup
for folder in bin sbin; do
  layers=$(printf "%s/$folder:" "${software[@]}" /usr)
  mount -t overlay -o "lowerdir=${layers%:}" overlay "/usr/$folder"
done

for folder in /run /home; do hide "$folder" 755; done
for folder in /tmp /var/tmp /dev/shm; do hide "$folder" 1777; done
bind "/proc/self/fd/$state_fd" /run/lab/shared

# The user must reach the checkout, wherever it is.
closed='' parent=$checkout
while parent=$(dirname "$parent") && [[ $parent != / ]]; do
  if [[ -d $parent && $(stat -c %A "$parent") != *[xt] ]]; then closed=$parent; fi
done
[[ -z $closed ]] || hide "$closed" 755
bind "/proc/self/fd/$checkout_fd" "$checkout"
exec {state_fd}<&- {checkout_fd}<&- {cgroup_fd}<&-

mkdir /run/lab/{etc,work} /run/sshd
cp -a /run/lab/shared/etc/. /run/lab/etc
mount -t overlay -o lowerdir=/etc,upperdir=/run/lab/etc,workdir=/run/lab/work overlay /etc
# Or mpi4py takes the MPI whose headers are installed, which differs between machines.
rm -f /etc/alternatives/libmpi.so-*
if [[ $home == shared ]]; then
  bind /run/lab/shared/home /home
else
  cp -a /run/lab/shared/home/. /home
fi

echo ready
while read -r _; do :; done
