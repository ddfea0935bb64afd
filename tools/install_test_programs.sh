#!/usr/bin/env bash
# Installs the programs that some tests drive: Chromium, curl, QEMU and gcloud. Safe to run again.
# A program that cannot be installed only makes its tests skip, so that is a warning here.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
command -v chromium >/dev/null || command -v chromium-browser >/dev/null || missing+=(chromium)
command -v curl >/dev/null || missing+=(curl)
command -v qemu-x86_64 >/dev/null || missing+=(qemu-user)
if ((${#missing[@]})); then
  if [[ $(id -u) == 0 ]] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  else
    echo "warning: install ${missing[*]} yourself, or the tests that use it skip" >&2
  fi
fi

if [[ ! -x .tools/gcloud/bin/gcloud ]]; then
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/.tools/gcloud" --channel conda-forge google-cloud-sdk
  else
    echo "warning: micromamba is not on PATH, so the tests that use gcloud skip" >&2
  fi
fi
