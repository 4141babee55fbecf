#!/usr/bin/env bash
# $MOUNTS/{sshfs,s3fs,rclone,rclone-cached}-{a,b}: two clients of each, as on two hosts. S3 is a private MinIO.
source "$(dirname "$0")/namespaces.sh"

unpack sshfs s3fs fuse3 libfuse2 libfuse3-3 openssh-sftp-server
[[ -x $home/conda/bin/rclone ]] || micromamba create -qy -p "$home/conda" -c conda-forge minio-server rclone
enter "$@"
export MOUNTS=$home/mounts
mkdir -p "$MOUNTS" && mount -t tmpfs tmpfs "$MOUNTS"
(
    cd "$MOUNTS"
    mkdir -p served/{sftp,s3/logs} {sshfs,s3fs,rclone,rclone-cached}-{a,b}
    endpoint=http://127.0.0.1:9000 user=tester password=not-a-secret
    unset "${!AWS_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    export HOME=$PWD/served PATH=$PATH:$home/conda/bin:$home/files/usr/bin:$home/files/bin
    export AWS_EC2_METADATA_DISABLED=true RCLONE_CONFIG=/dev/null RCLONE_S3_PROVIDER=Minio
    export RCLONE_S3_ENDPOINT=$endpoint RCLONE_S3_ACCESS_KEY_ID=$user RCLONE_S3_SECRET_ACCESS_KEY=$password
    MINIO_ROOT_USER=$user MINIO_ROOT_PASSWORD=$password MINIO_UPDATE=off MINIO_BROWSER=off \
        minio server --quiet --address 127.0.0.1:9000 served/s3 &
    await curl -sf $endpoint/minio/health/cluster
    printf '#!/bin/sh\nexec %q\n' "$home/files/usr/lib/openssh/sftp-server" >served/ssh && chmod +x served/ssh
    (umask 77 && echo $user:$password >served/passwd)
    LD_LIBRARY_PATH=$(printf '%s:' "$home"/files/{,usr/}lib/*-linux-gnu) && export LD_LIBRARY_PATH
    for side in a b; do
        sshfs -o "ssh_command=$PWD/served/ssh" "localhost:$PWD/served/sftp" "$PWD/sshfs-$side"
        s3fs logs "$PWD/s3fs-$side" -o "url=$endpoint,use_path_request_style,passwd_file=$PWD/served/passwd"
        rclone mount --daemon :s3:logs "$PWD/rclone-$side"
        rclone mount --daemon :s3:logs "$PWD/rclone-cached-$side" --vfs-cache-mode writes --cache-dir "served/$side"
    done
) &>"$home/setup.log"
"$@"
