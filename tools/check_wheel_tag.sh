#!/usr/bin/env bash
# Fails unless a wheel's name ends in the manylinux tag that auditwheel finds for its library.
#
#   tools/check_wheel_tag.sh BIN_DIR WHEEL
set -euo pipefail
tag=$("$1/auditwheel" show --json "$2" | "$1/python" -c 'import json, sys; print(json.load(sys.stdin)["overall_tag"])')
[[ $tag == manylinux_* && $2 == *-$tag.whl ]] || { echo "error: auditwheel finds $tag for $2" >&2 && exit 1; }
