#!/usr/bin/env bash
# Installs the programs that some tests drive: Chromium, curl, gettext, QEMU, gcloud, and the C's checkers.
# Safe to run again.
# A program that cannot be installed only makes its tests skip, so that is a warning, except with CI=true.
set -euo pipefail
cd "$(dirname "$0")/.."

lacking() {
  if [[ ${CI:-} == true ]]; then
    echo "error: $1" >&2
    exit 1
  fi
  echo "warning: $1, or the tests that need it skip" >&2
}

missing=()
command -v chromium >/dev/null || command -v chromium-browser >/dev/null || missing+=(chromium)
command -v curl >/dev/null || missing+=(curl)
command -v msgfmt >/dev/null || missing+=(gettext)
command -v qemu-x86_64 >/dev/null || missing+=(qemu-user)
command -v clang-format >/dev/null || missing+=(clang-format)
command -v aarch64-linux-gnu-gcc >/dev/null || missing+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
[[ -d /usr/include/simde ]] || missing+=(libsimde-dev)
if ((${#missing[@]})); then
  if [[ $(id -u) == 0 ]] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  else
    lacking "install ${missing[*]} yourself"
  fi
fi

if [[ ! -x .tools/gcloud/bin/gcloud ]]; then
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/.tools/gcloud" --channel conda-forge google-cloud-sdk
  else
    lacking "put micromamba on PATH, to install gcloud with"
  fi
fi
