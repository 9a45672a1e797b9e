#!/usr/bin/env bash
# Trains or resumes one run on several GPUs of this machine, from one process. DRY_RUN=1 only prints.
#   launch/gpus.sh 0,1,2,3 --config=s3dis --config.data.root=DIR --workdir=RUN
set -euo pipefail

if [ $# -lt 2 ] || [[ $1 == -* ]]; then
  echo "Usage: $0 GPU,GPU,... --config=CONFIG [FLAG ...]" >&2
  exit 2
fi
# Naming the platform makes a missing driver an error, rather than days on the CPU.
command=(env JAX_PLATFORMS=cuda,cpu "CUDA_VISIBLE_DEVICES=$1" iaf-jax "${@:2}")
printf '%q ' "${command[@]}"
echo
[ -n "${DRY_RUN:-}" ] || exec "${command[@]}"
