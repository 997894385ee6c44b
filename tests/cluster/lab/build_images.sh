#!/usr/bin/env bash
# Writes roundel.tar and pause.tar to the working directory. It needs a mount namespace of its own.
set -euo pipefail
tools=$1 base=$2 compiler_cache=$3 checkout=$4 image=$5 pause_image=$6

# Keep all that buildah writes in one folder, which is removed at the end.
mkdir -p scratch/{cache,lib,tmp} /var/cache/containers
clean_up() {
  umount --lazy /var/lib /var/cache/containers
  rmdir --ignore-fail-on-non-empty /var/cache/containers
  rm -rf --one-file-system scratch
}
trap clean_up EXIT
export TMPDIR=$PWD/scratch/tmp BUILDAH_ISOLATION=chroot
mount -t overlay -o "lowerdir=$tools/usr:/usr" overlay /usr
mount --bind scratch/lib /var/lib
mount --bind scratch/cache /var/cache/containers
buildah() {
  command buildah --root /var/lib/storage --runroot /var/lib/run --storage-driver overlay "$1" \
    --signature-policy "$tools/etc/containers/policy.json" "${@:2}"
}

# from_scratch <name> <folder> <instruction>: makes an image of the folder's files.
from_scratch() {
  printf 'FROM scratch\nCOPY . /\n%s\n' "$3" >scratch/Dockerfile
  buildah build --quiet --file "$PWD/scratch/Dockerfile" --tag "docker.io/library/$1" "$2"
}

save() { buildah push --quiet "docker.io/library/$1" "docker-archive:$2:$1"; }

install -D /usr/bin/catatonit scratch/pause/pause
from_scratch "$pause_image" scratch/pause 'ENTRYPOINT ["/pause", "-P"]'
save "$pause_image" pause.tar

from_scratch debian:12 "$base" 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'
# PyTorch is left out. Its CPU build is not on PyPI, and the other takes several GB.
buildah build --file "$checkout/deploy/Dockerfile" --target cpu --tag "docker.io/library/$image" \
  --build-arg EXTRAS=tensorflow-cpu --pull-never --volume "$compiler_cache:/mnt" "$checkout"
save "$image" roundel.tar
