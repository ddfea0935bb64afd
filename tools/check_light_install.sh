#!/usr/bin/env bash
# Installs light/ from its wheel with every requirement at its lower bound, and uses T5-Small there.
#
#   tools/check_light_install.sh WORK_DIR
#
# It takes .venv's Python, which must be the oldest that is supported: newer ones have no wheels of old releases.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=${VENV:-$checkout/.venv}/bin
work=$(realpath -m "$1")/light

"$tools/uv" venv --quiet --clear --python "$tools/python" "$work"
cd "$work"
# The wheel is built from the source archive, which shows that the archive is whole.
"$tools/uv" build --quiet --out-dir dist "$checkout/light"
"$checkout/tools/check_wheel_tag.sh" "$tools" dist/*.whl
"$tools/uv" pip install --quiet --python bin/python --resolution lowest-direct -r "$checkout/light/setup.py" \
  --extra={constraints,evaluate,parquet,translate,xlsx}
"$tools/uv" pip install --quiet --python bin/python --no-deps dist/*.whl
bin/python -c 'import importlib.util as u; assert not any(map(u.find_spec, ["tensorflow", "t5", "mesh_tensorflow"]))'

# The wheel must hold the library, so nothing may be built at the first use.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} UV_CACHE_DIR=$("$tools/uv" cache dir)
export CC=/no/compiler XDG_CACHE_HOME=$work/cache
published=$(bin/t5-export --gin_file=export.gin --target=onnx --quantize=int8)
bin/python -c 'import sys, t5_export; assert t5_export.load(sys.argv[1]).backend == "compiled"' "$published"
german=("$published" --target_language=de)
echo '# Thank **you**.' | bin/t5-export translate "${german[@]}" --format=markdown | grep -i '^# .*dank'
echo 'Thank you.' | bin/t5-export predict "${german[@]}" --options='regex=[0-9]{3}' | grep -Ex '[0-9]{3}'
printf 'en,de\nGood morning.,Guten Morgen.\n' >in.csv
for table in out.parquet out.xlsx; do
  bin/t5-export predict "${german[@]}" --input_file=in.csv --column=en --output_file=$table
  bin/t5-export evaluate "${german[@]}" --input_file=$table --column=en --reference_column=de \
    --metric={chrf,rouge1} | grep '100\.0'
done

port=$(bin/python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
(cd "$published" && exec "$work/bin/python" -m t5_runtime.serve --host=127.0.0.1 --port="$port") &
trap "kill $!" EXIT
ask() { curl -sS --fail --retry 9 --retry-connrefused -H 'Content-Type: application/json' "127.0.0.1:$port/$1" -d "$2"; }
ask generate '{"inputs": "translate English to German: Thank you."}' | grep -i dank
ask translate '{"q": "Thank you.", "source": "en", "target": "de"}' | grep -i dank

# Without a compiler the source installs all the same, and ONNX Runtime answers.
"$tools/uv" pip install --quiet --python bin/python --no-deps --no-cache --reinstall dist/*.tar.gz
bin/python - "$published" <<'PYTHON'
import sys, t5_export
model = t5_export.load(sys.argv[1])
assert (model.backend, model.predict(["Good morning."], target_language="de")) == ("onnxruntime", ["Guten Morgen."])
PYTHON
