#!/usr/bin/env bash
# Runs the papers' headline experiments one after another, on all of this machine's devices.
# Each takes days. Run it again to resume. Further arguments go to every run; DRY_RUN=1 only prints.
set -euo pipefail

if [ $# -lt 3 ]; then
  echo "Usage: $0 S3DIS_DIR SCANNET_DIR RUNS_DIR [--config.KEY=VALUE ...]" >&2
  exit 2
fi
s3dis=$1 scannet=$2 runs=$3
shift 3

for run in s3dis:iaf_net scannet:iaf_net scannet:refl_minkunet34c \
  s3dis:refl_minkunet18_wide s3dis:refl_point_transformer s3dis:refl_kpconv_deformable; do
  dataset=${run%%:*}
  command=(iaf-jax "--config=$run" "--config.data.root=${!dataset}" "--workdir=$runs/${run/:/-}" "$@")
  printf '%q ' "${command[@]}"
  echo
  [ -n "${DRY_RUN:-}" ] || "${command[@]}"
done
