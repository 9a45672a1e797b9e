#!/usr/bin/env bash
# Runs the papers' headline experiments one after another, on all of this machine's devices.
# docs/reproducing.md has their scores and costs.
# Run it again to resume. Further arguments go to every run; DRY_RUN=1 only prints.
set -euo pipefail

if [ $# -lt 3 ]; then
  echo "Usage: $0 S3DIS_DIR SCANNET_DIR RUNS_DIR [--config.KEY=VALUE ...]" >&2
  exit 2
fi
s3dis=$1 scannet=$2 runs=$3
shift 3

start() {
  printf '%q ' "$@"
  echo
  [ -n "${DRY_RUN:-}" ] || "$@"
}

for run in s3dis:iaf_net scannet:iaf_net scannet:refl_minkunet34c \
  s3dis:refl_minkunet18_wide s3dis:refl_point_transformer s3dis:refl_kpconv_deformable; do
  dataset=${run%%:*}
  start iaf-jax "--config=$run" "--config.data.root=${!dataset}" "--workdir=$runs/${run/:/-}" "$@"
done
start iaf-jax crossval --config=s3dis:iaf_net "--config.data.root=$s3dis" "--workdir=$runs/s3dis-iaf_net-crossval" "$@"
