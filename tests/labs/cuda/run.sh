#!/usr/bin/env bash
# run.sh VENV [pytest's arguments]: runs test_lab.py on that environment's CUDA build of torch, with no GPU.
# stand_in.c takes the place of CUDA's runtime and driver. It needs Linux on x86-64, and gcc.
set -euo pipefail

lab=$(dirname "$(realpath "$0")")
venv=$(realpath "$1")
shift

if [[ $lab/stand_in.c -nt $venv/stand_in/libcuda.so.1 ]]; then
    includes=()  # the structs' layouts are those of the CUDA that this torch was built with
    for folder in "$venv"/lib/python*/site-packages/{nvidia/{cu??,cuda_runtime},triton/backends/nvidia}/include; do
        includes+=(-isystem "$folder")
    done
    mkdir -p "$venv/stand_in"
    gcc -O1 -g -Wall -shared -fPIC "${includes[@]}" "$lab/stand_in.c" -Wl,-soname,libcuda.so.1 \
        -o "$venv/stand_in/libcuda.so.1"
    ln -sf libcuda.so.1 "$venv/stand_in/libcuda.so"
fi

export LD_PRELOAD=$venv/stand_in/libcuda.so.1 TRITON_LIBCUDA_PATH=$venv/stand_in
export TRITON_CACHE_DIR=$venv/cache/triton TORCHINDUCTOR_CACHE_DIR=$venv/cache/inductor
export TORCHINDUCTOR_COMPILE_THREADS=1  # no pool of compilers, each of which would load torch
exec "$venv/bin/pytest" "$lab/test_lab.py" "$@"
