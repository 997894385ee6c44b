# The driver's first process. It waits for the workers, runs the command, and exits with its status.
# shellcheck shell=bash source=deploy/helm/files/prepare.sh
source /horovod/generated/prepare.sh

# follow_lease <worker>: reads the output of the worker's lease.sh, and fails if that never ran.
follow_lease() {
  local address
  read -r address || return
  umask 022 # SSH refuses settings that others can write.
  # Record the address, since another DNS server of the cluster may have cached a failed lookup.
  printf 'Host %s\n  HostName %s\n' "$1" "$address" >"$state/$1.new"
  mv "$state/$1.new" "$state/$1.address"
  if read -r _; then
    say "$1 is being terminated, so the run ends"
    kill -TERM $$
  fi
}

hold_lease() {
  until ssh -o ConnectTimeout=10 "$1" bash /horovod/generated/lease.sh \
    <>$state/silence 2>>"$state/$1.log" | follow_lease "$1"; do
    sleep 1
  done
}

await_workers() {
  local workers worker
  mapfile -t workers < <(tail -n +2 /horovod/generated/hostfile | cut -d ' ' -f 1)
  say "waiting for ${#workers[@]} worker(s)"
  mkfifo $state/silence
  for worker in "${workers[@]}"; do hold_lease "$worker" & done
  for worker in "${workers[@]}"; do
    until [[ -e $state/$worker.address ]]; do
      ((SECONDS <= start_timeout)) ||
        die "$worker did not answer in $start_timeout s. See whether its pod is pending, or raise" \
          "startTimeoutSeconds. The last try gave: $(tail -n 1 "$state/$worker.log")"
      sleep 0.1
    done
  done
}

run_command() {
  local group status=0 is_ending=''
  set -m # A process group of its own, so that a signal reaches every program of the command.
  bash /horovod/generated/command &
  group=$!
  set +m
  # Forward SIGTERM only once, because a second one means "kill". When a release is removed, every
  # pod reports it.
  trap 'trap "" TERM; is_ending=1; kill -TERM -- "-$group" || true' TERM
  wait "$group" || status=$?
  # The shell exits at once, but a launcher gives its ranks time to end, so wait for the group.
  while [[ $is_ending ]] && kill -0 -- "-$group" 2>/dev/null; do sleep 0.1; done
  return "$status"
}

# With binding, all pods that share a node would bind to its first core.
export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy:-none}
# Only the driver knows the workers' addresses for certain.
export OMPI_MCA_plm_rsh_no_tree_spawn=${OMPI_MCA_plm_rsh_no_tree_spawn:-1}

await_workers
run_command
