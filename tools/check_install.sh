#!/usr/bin/env bash
# Installs the package into a clean environment outside the checkout and uses it as a new user would.
#
#   tools/check_install.sh PYTHON wheel|git WORK_DIR
#
# It exports T5-Small with the packaged export.gin, and a tiny Mesh-TF checkpoint through both engines.
# Runs that share WORK_DIR also load each other's exports. INSTALLER=pip uses pip alone, which is slow.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE
python=$1 kind=$2 work=$(realpath -m "$3")
checkout=$(cd "$(dirname "$0")/.." && pwd)
name=$kind-$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
bin=$work/$name/bin

"$python" -m venv --clear "$work/$name"
if [[ ${INSTALLER:-uv} == uv ]]; then
  "$bin/pip" install --quiet uv
  install=("$bin/uv" pip install --quiet --python "$bin/python")
else
  install=("$bin/pip" install --quiet)
fi
if [[ $kind == wheel ]]; then
  "${install[@]}" auditwheel build
  # From a copy, since building writes beside the source, and through an sdist, as a release is built.
  mkdir "$work/$name/source"
  cp -r "$checkout"/{t5_export,gin,setup.py,pyproject.toml,MANIFEST.in,LICENSE,README.md} "$work/$name/source"
  "$bin/python" -m build --outdir "$work/$name/dist" "$work/$name/source" >/dev/null 2>&1
  "$checkout/tools/check_wheel_tag.sh" "$bin" "$work/$name"/dist/*.whl
  "${install[@]}" "$work/$name"/dist/*.whl
else
  "${install[@]}" "git+file://$checkout"
fi
"$bin/pip" check

cd "$work/$name"
answer=$("$bin/python" -m t5_export.main --gin_file=export.gin)
echo 'translate English to German: Thank you.' | "$bin/t5-export" predict "$answer" | grep -i 'dank'

if [[ ! -d $work/mesh ]]; then
  # The checkout comes last on the path, so that only its tests package is taken from there.
  "$bin/python" -c 'import sys; sys.path.append(sys.argv[1])
from tests.builders import mesh
mesh.build(sys.argv[2], {"tiny": mesh.PLAIN["t5.1.1"]})' "$checkout" "$work/mesh"
fi
for engine in native estimator; do
  "$bin/t5-export" --model_dir="$work/mesh/tiny" --export_dir="$work/exports/$name-$engine" --engine=$engine
done
"$bin/python" - "$work"/exports/* <<'PYTHON'
import sys

import t5_export

answers = {tuple(t5_export.load(path).predict(["the quick brown fox", "a"])) for path in sys.argv[1:]}
assert len(answers) == 1, answers
print(f"{len(sys.argv) - 1} exports give the same answers")
PYTHON
