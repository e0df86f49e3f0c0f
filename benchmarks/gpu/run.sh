#!/bin/sh
# Usage: sh run.sh [OPTIONS OF python -m benchmarks.gpu], with the bundle's parts in the same directory.
# It installs into a temporary directory, and writes gpu-report.md to the working directory.
set -eu
python=${PYTHON:-python3}
bundle_directory=$(dirname "$0")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

cat "$bundle_directory"/part-* | tar -x -C "$work_directory"
"$python" -m pip install --quiet --no-index --no-deps --no-compile --ignore-requires-python \
    --target "$work_directory/site" "$work_directory"/wheels/*.whl
for weights in "$work_directory"/weights/*; do
    if [ -f "$weights" ]; then set -- --weights "$weights" "$@"; fi
done
PYTHONPATH="$work_directory/site:$work_directory/project" HF_HUB_OFFLINE=1 "$python" -P -m benchmarks.gpu "$@"
