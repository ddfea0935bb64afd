#!/usr/bin/env bash
# Makes locks/ agree with setup.py. Pins stay where they can, unless uv's --upgrade or --upgrade-package is given.
#
#   tools/lock.sh UV [FLAGS]
set -euo pipefail
cd "$(dirname "$0")/.."
for lock in locks/3.*.txt; do
  "$1" pip compile --quiet setup.py locks/tools.in --extra test --extra torch --excludes <(echo torch) \
    --python-version "$(basename "$lock" .txt)" --python-platform x86_64-manylinux_2_35 \
    --no-annotate --custom-compile-command 'make lock' --output-file "$lock" "${@:2}" >/dev/null
done
