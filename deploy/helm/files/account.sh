# Writes the pod's /etc/passwd: the image's, with an account that SSH can use for the pod's user.
# That user may be unknown to the image, and CRI-O then adds an account that cannot log in.
# shellcheck shell=bash
set -eu

has_account=''
while IFS= read -r entry || [[ $entry ]]; do
  IFS=: read -r _ _ uid _ _ _ shell <<<"$entry"
  if [[ $uid == "$UID" ]]; then
    [[ $shell != */nologin && $shell != */false ]] || continue
    has_account=1
  fi
  echo "$entry"
done </etc/passwd >/horovod/account/passwd

if [[ ! $has_account ]]; then
  home=/run/horovod/home
  mkdir -p $home
  echo "user$UID:x:$UID:$(id -g)::$home:$BASH" >>/horovod/account/passwd
fi
