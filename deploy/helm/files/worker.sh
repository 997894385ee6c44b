# A worker's first process. It serves SSH until the driver has ended.
# shellcheck shell=bash source=deploy/helm/files/prepare.sh
source /horovod/generated/prepare.sh

(umask 077 && export -p >$state/environment)
mkfifo $state/to-worker $state/to-driver
exec {inbox}<>$state/to-worker {outbox}<>$state/to-driver
{
  /usr/sbin/sshd -D -e -f /horovod/generated/sshd_config || true
  echo sshd-ended >&"$inbox"
} &

read -r -t "$start_timeout" -u "$inbox" event ||
  die "no driver came in $start_timeout s. See whether its pod is pending, or raise startTimeoutSeconds"

if [[ $event == claimed ]]; then
  # Exiting now would kill our ranks without warning. Instead, the driver asks all ranks to end, and
  # then releases this worker.
  trap 'echo terminating >&"$outbox"' TERM
  read -r -u "$inbox" event
fi
[[ $event == released ]] || die "sshd has ended, or a second driver has come"
say "the driver has ended"
