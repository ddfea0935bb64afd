#!/usr/bin/env bash
# Checks the C's format, builds it with warnings as errors, and runs the conformance suite under the address and
# undefined-behaviour sanitizers, with this CPU's kernels and with plain C's.
#
#   tools/check_c.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export XDG_CACHE_HOME=$work T5_EXPORT_CONFORMANCE_DIR=${T5_EXPORT_CONFORMANCE_DIR:-$work/models}
# Under the sanitizers, the hundreds of thorough searches and shapes would take many minutes.
suite=(tests/runtime/backends -k 'compiled and (not thorough or random_calls)')
build() {
  "$python" -c 'import pathlib, sys
from t5_export.runtime.backends.compiled import building
building.build(pathlib.Path(sys.argv[1]))' "$work/t5_export"
}

find t5_export tests tools -name '*.[ch]' -exec clang-format --dry-run --Werror {} +

export T5_EXPORT_CFLAGS='-Wall -Wextra -Wshadow -Wno-missing-field-initializers -Werror'
build
# This also makes the suite's models, if they are not there yet, so that torch need not run under the sanitizer.
"$python" -m pytest -q "${suite[@]}"

export T5_EXPORT_CFLAGS='-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
build
for cap in '' generic; do
  # Python itself frees little at exit, so leaks are not reported.
  T5_EXPORT_ISA=$cap ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$(cc -print-file-name=libasan.so) \
    setarch -R "$python" -m pytest -q --capture=sys "${suite[@]}"
done
