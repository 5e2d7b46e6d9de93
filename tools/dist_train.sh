#!/usr/bin/env bash
# Equivalent to MMSeg's dist_train.sh. With no GPU, GPUS is the number of CPU processes.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [train.py arguments]" >&2; exit 2; }
exec python -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$2" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/train.py" "${@:1:1}" --launcher pytorch "${@:3}"
