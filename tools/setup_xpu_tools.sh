#!/usr/bin/env bash
# Fetch Intel's Triton, its OpenCL CPU runtime and ocloc into DIR, apart from the main environment.
# usage: setup_xpu_tools.sh PYTHON DIR
set -euo pipefail
python=$1
mkdir -p "$2"
cd "$2"

if [ ! -e python/.done ]; then
    # Intel's Triton installs as `triton`. It goes ahead of torch's on PYTHONPATH, and replaces nothing.
    "$python" -m pip install -q --no-deps --upgrade --target python \
        triton-xpu==3.3.0b1 pyopencl pytools platformdirs siphash24
    "$python" -m pip install -q --ignore-installed --no-warn-script-location --prefix opencl \
        intel-opencl-rt==2026.3.1 intel-cmplr-lib-rt==2026.3.1
    touch python/.done
fi

if [ ! -e ocloc ]; then
    # Debian 12's ocloc predates Battlemage, so unpack sid's with its own libc. The system is not touched.
    if [ ! -e /usr/share/keyrings/debian-archive-keyring.gpg ]; then
        echo "ocloc comes from Debian: install debian-archive-keyring, or link a current ocloc as $PWD/ocloc" >&2
        exit 1
    fi
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/\?$' || true)
    mkdir -p apt/lists/partial apt/cache/archives/partial apt/empty sid
    touch apt/status
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:-http://deb.debian.org/debian} sid main" \
        >apt/sources.list
    apt=(apt-get -qq -o "Dir::Etc::sourcelist=$PWD/apt/sources.list" -o "Dir::Etc::sourceparts=$PWD/apt/empty"
        -o "Dir::State::lists=$PWD/apt/lists" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt/cache"
        -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends intel-ocloc libigc2 libigdfcl2
    for package in apt/cache/archives/*.deb; do dpkg-deb -x "$package" sid; done
    for package in apt/cache/archives/{intel-ocloc,libigc2}_*.deb; do dpkg-deb --show "$package"; done >versions
    libraries=$PWD/sid/usr/lib/x86_64-linux-gnu
    printf '#!/bin/sh\nexec "%s/ld-linux-x86-64.so.2" --library-path "%s" "%s" "$@"\n' \
        "$libraries" "$libraries" "$(ls "$PWD"/sid/usr/bin/ocloc-*)" >ocloc
    chmod +x ocloc
fi
