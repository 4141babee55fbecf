#!/usr/bin/env bash
# Debian 13's programs in place of the host's: SLURM 24.11 and HTCondor 23.9.
source "$(dirname "$0")/namespaces.sh"

if [[ ! -e $home/built ]]; then
    rm -rf "$home" && mkdir -p "$home"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    packages=condor,slurmctld,slurmd,slurm-client,munge,iproute2,procps,libffi8,libsqlite3-0,libexpat1
    unshare --mount mmdebstrap --quiet --mode=root --variant=apt --include=$packages trixie "$home/root" "$mirror"
    echo '127.0.0.1 localhost' >"$home/root/etc/hosts"
    echo 'nameserver 127.0.0.1' >"$home/root/etc/resolv.conf"
    touch "$home/built"
fi
enter "$@"
mount --bind /usr/local "$home/root/usr/local"  # where the interpreter may be
mkdir -p "$home/root$LABS" && mount --bind "$LABS" "$home/root$LABS"
mount -t tmpfs tmpfs /run && mkdir /run/lock
for part in etc usr var; do mount --rbind "$home/root/$part" "/$part"; done
"$@"
