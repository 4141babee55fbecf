#!/usr/bin/env bash
# A pool of one host. It runs inside debian13.sh, and its jobs run $JOB_PYTHON.
source "$(dirname "$0")/namespaces.sh"

pool=/run/pool
mkdir -p $pool/{log,spool,execute,lock,run} && chown -R condor: $pool
export CONDOR_CONFIG=$pool/config
{
    printf '%s\n' 'RELEASE_DIR = /usr' 'LIBEXEC = /usr/libexec/condor' "LOCAL_DIR = $pool" "LOCK = $pool/lock" \
        "RUN = $pool/run" 'use role : Personal' 'ENABLE_IPV6 = false' 'RUNBENCHMARKS = false' 'MAIL = /bin/true' \
        'SEC_DEFAULT_AUTHENTICATION_METHODS = FS' 'BASE_CGROUP =' 'MOUNT_UNDER_SCRATCH =' 'NUM_CPUS = 8' \
        'DedicatedScheduler = "DedicatedScheduler@localhost"' 'STARTD_ATTRS = DedicatedScheduler'
    printf '%s = 127.0.0.1\n' CONDOR_HOST NETWORK_INTERFACE ALLOW_{READ,WRITE,DAEMON,NEGOTIATOR,ADMINISTRATOR}
    printf '%s = localhost\n' {UID,FILESYSTEM}_DOMAIN
    printf '%s = 2\n' NEGOTIATOR_{INTERVAL,CYCLE_DELAY,MIN_INTERVAL} {SCHEDD,UPDATE}_INTERVAL
} >$CONDOR_CONFIG

# HTCondor runs no job as root. So in this namespace, a closed folder such as /root gives way to an open
# one that holds only the interpreter and the checkout.
needed=("$("$JOB_PYTHON" -c 'import sys; print(sys.base_prefix)')" "$PWD")
for at in "${!needed[@]}"; do mkdir "/run/kept-$at" && mount --bind "${needed[at]}" "/run/kept-$at"; done
for at in "${!needed[@]}"; do
    closed=${needed[at]}
    runuser -u daemon -- test -x "$closed" && continue
    until runuser -u daemon -- test -x "$(dirname "$closed")"; do closed=$(dirname "$closed"); done
    mount -t tmpfs -o mode=755 tmpfs "$closed"
    for each in "${!needed[@]}"; do mkdir -p "${needed[each]}" && mount --bind "/run/kept-$each" "${needed[each]}"; done
done

condor_master
await sh -c 'condor_q && condor_status -af Name | grep .'
"$@"
