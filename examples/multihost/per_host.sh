#!/bin/bash
# Runs this host's part of a job through jax_ep.launch. Give every host the same list, and its own
# position in it:
#
#   node0$ examples/multihost/per_host.sh node0:3,node1:8 0 examples/train_moe.py
#   node1$ examples/multihost/per_host.sh node0:3,node1:8 1 examples/train_moe.py
#
# The list may be a file, with an entry on each line. The launcher's options may come before the
# program. PYTHON and PORT replace the defaults.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/read_hosts.sh"

if [[ $# -lt 3 ]]; then
    echo "usage: $0 (HOST:PROCESSES[,HOST:PROCESSES...] | FILE) POSITION [options]" \
        "(script.py | -m module) [args ...]" >&2
    exit 2
fi
read_hosts "$1"
position=$2
shift 2
if [[ ! $position =~ ^(0|[1-9][0-9]{0,8})$ ]] || ((position >= ${#names[@]})); then
    echo "$0: the position must be from 0 to $((${#names[@]} - 1)), found '$position'." >&2
    exit 2
fi

total=0
for index in "${!names[@]}"; do
    if ((index == position)); then first=$total; fi
    total=$((total + counts[index]))
done
exec "${PYTHON:-python}" -m jax_ep.launch --coordinator "${names[0]}:${PORT:-29500}" \
    --total "$total" --first "$first" -n "${counts[position]}" "$@"
