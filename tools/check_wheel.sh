#!/usr/bin/env bash
# Installs the wheel on a Python with a current TensorFlow, and runs the both_tensorflows tests on it.
#
#   tools/check_wheel.sh PYTHON WORK_DIR
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(realpath -m "$2")
bin=$work/wheel-$("$1" -c 'import sys; print(*sys.version_info[:2], sep=".")')/bin

"$checkout/tools/check_install.sh" "$1" wheel "$work"
"$bin/uv" pip install --quiet --python "$bin/python" pytest nbclient ipykernel

# A copy of everything but the package, so that the tests can only import the wheel.
mkdir "$work/tests-only"
cp -r "$checkout"/{tests,tools,examples,pyproject.toml} "$work/tests-only"
ln -s "$checkout/../shared" "$work/shared"
cd "$work/tests-only"
# Other test files import packages that only the checkout's environment has.
mapfile -t marked < <(grep -rl --include='test_*.py' 'mark\.both_tensorflows' tests)
"$bin/python" -m pytest -q --installed -m both_tensorflows "${marked[@]}"
