# Sourced by each lab, which is run as root: `LAB.sh COMMAND...`.
set -euo pipefail
export LABS=${LABS:-/var/tmp/vissl-tb-labs}  # downloads are kept here
home=$LABS/$(basename "$0" .sh)

# unpack PACKAGE...: Debian's files under $home/files, with nothing installed or started.
unpack() {
    [[ -e $home/unpacked ]] && return
    mkdir -p "$home/debs" "$home/files"
    (cd "$home/debs" && apt-get download -qq "$@" && for deb in *.deb; do dpkg -x "$deb" ../files; done)
    touch "$home/unpacked"
}

# enter "$@": go on as process 1 of new namespaces, so that daemons and mounts end with the command.
enter() {
    (($$ == 1)) || exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
    hostname localhost
    ip link set lo up
}

# await COMMAND...: until it succeeds, for a minute at most.
await() {
    for _ in {1..120}; do "$@" &>/dev/null && return; sleep 0.5; done
    "$@"
}
