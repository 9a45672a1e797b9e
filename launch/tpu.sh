#!/usr/bin/env bash
# Trains or resumes one run on every worker of a Cloud TPU VM that has iaf-jax[tpu] installed. DRY_RUN=1 only prints.
#   launch/tpu.sh NAME ZONE --config=s3dis --config.data.root=DIR --workdir=RUN
# All workers must see the same DIR and RUN.
set -euo pipefail

if [ $# -lt 3 ] || [[ $1 == -* ]]; then
  echo "Usage: $0 TPU_NAME ZONE --config=CONFIG [FLAG ...]" >&2
  exit 2
fi
# The workers' shells read the command once more, so each argument is quoted for them.
remote=$(printf '%q ' iaf-jax "${@:3}" --coordinator=auto)
command=(gcloud compute tpus tpu-vm ssh "$1" "--zone=$2" --worker=all "--command=bash -lc $(printf '%q' "$remote")")
printf '%q ' "${command[@]}"
echo
[ -n "${DRY_RUN:-}" ] || exec "${command[@]}"
