#!/usr/bin/env bash
# Grid Engine 8.1.9, with one queue that gives 20 s of notice.
source "$(dirname "$0")/namespaces.sh"

unpack gridengine-{common,master,exec,client} libjemalloc2 libmunge2 libhwloc15
enter "$@"
programs=$home/files/usr/lib/gridengine defaults=$home/files/usr/share/gridengine
export SGE_ROOT=$home/cell SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
export PATH=$programs:$PATH LD_LIBRARY_PATH=$programs
mount -t overlay -o "ro,lowerdir=/usr:$home/files/usr" overlay /usr  # its libraries have fixed paths
mkdir -p "$SGE_ROOT" && mount -t tmpfs -o mode=755 tmpfs "$SGE_ROOT"

# settings NAME=VALUE...: changes those lines of the input.
settings() {
    local edits=()
    for setting; do edits+=(-e "s#^${setting%%=*} .*#${setting%%=*} ${setting#*=}#"); done
    sed -e "s#/var/spool/gridengine#$SGE_ROOT#" "${edits[@]}"
}
(
    cd "$SGE_ROOT"
    mkdir -p default/common qmaster/job_scripts execd spooldb
    echo localhost >default/common/act_qmaster
    settings admin_user=none "binary_path=$programs" <"$defaults/default-bootstrap" >default/common/bootstrap
    settings min_uid=0 min_gid=0 mailer=/bin/true load_report_time=00:00:02 <"$defaults/default-configuration" >global
    spoolinit berkeleydb libspoolb "$SGE_ROOT/spooldb" init
    spooldefaults.bin configuration global
    spooldefaults.bin complexes "$defaults/util/resources/centry"
    spooldefaults.bin usersets "$defaults/util/resources/usersets"
    spooldefaults.bin managers root
    sge_qmaster
    await qconf -sh
    qconf -as localhost
    qconf -ssconf | settings schedule_interval=0:0:1 >scheduler && qconf -Msconf scheduler
    qconf -sq | settings qname=all.q hostlist=localhost slots=8 load_thresholds=NONE shell=/bin/sh pe_list=NONE \
        rerun=TRUE notify=00:00:20 >queue && qconf -Aq queue
    sge_execd
    await sh -c '! qselect -qs u'
) >"$home/setup.log"
"$@"
