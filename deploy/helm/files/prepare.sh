# Start-up for the driver and the workers: checks the user, and puts the keys where SSH reads them.
# shellcheck shell=bash disable=SC2034 # The scripts that source this use the variables.
set -eu

start_timeout=$1
state=/run/horovod

say() { echo "$HOSTNAME: $*" >&2; }

die() {
  say "$*"
  exit 1
}

# A container's first process gets only the signals that it handles.
trap 'exit 143' TERM

whoami &>/dev/null ||
  die "SSH needs an account for user $UID, and the /etc/passwd of volumeMounts has none"
# For a user whom the image does not know, the container runtime may have set HOME to /.
[[ ! -d $state/home || ${HOME:-/} != / ]] || export HOME=$state/home

# SSH needs a key that only its owner can read, with Unix line endings and a final newline.
(umask 077 && tr -d '\r' </horovod/keys/private >$state/key && echo >>$state/key)
public_key=$(ssh-keygen -y -P '' -f $state/key | cut -d ' ' -f 1,2)
[[ $public_key ]] || die "ssh.privateKey is damaged, or has a passphrase"
[[ ! -e /horovod/keys/public ]] || grep -qF "$public_key" /horovod/keys/public ||
  die "ssh.publicKey does not belong to ssh.privateKey"

# One key pair authenticates the driver to the workers, and the workers to the driver.
echo "$public_key" >$state/key.pub
echo "worker $public_key" >$state/known_hosts
