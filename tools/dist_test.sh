#!/usr/bin/env bash
# Equivalent to MMSeg's dist_test.sh. With no GPU, GPUS is the number of CPU processes.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT GPUS [test.py arguments]" >&2; exit 2; }
exec python -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$3" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/test.py" "${@:1:2}" --launcher pytorch "${@:4}"
