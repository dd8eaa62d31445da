#!/bin/bash
# Windows' own builds of Python, torch and llvmlite, under wine.
source "$(dirname "$0")/common.sh"
need wine "On Debian: apt-get install --no-install-recommends wine wine64"

export WINEPREFIX=$environment/wine WINEDEBUG=${WINEDEBUG:--all}
# wine 8 lacks `crealf`, which Microsoft's own runtime has, and GetNumaNodeProcessorMaskEx.
export WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b" KMP_AFFINITY=disabled
unset TMPDIR  # or Python would prefer it to wine's own folder

set_up() {
    create "$environment" --platform win-64 python=3.11
    # Newer releases of safetensors need a DLL that wine 8 lacks.
    uv pip install --target "$environment/Lib/site-packages" --python-platform windows \
        --python-version 3.11 torch==2.13.0 safetensors==0.4.2 "${test_tools[@]}" --editable "$root"
    wineboot --init
    wine winecfg -v win10
}

set_up_once
# Python cannot use every kind of Linux stream under wine, but it can use a pipe.
WINEPATH=$(winepath --windows "$environment/Library/bin") \
    wine "$environment/python.exe" "$@" 2>&1 < /dev/null | cat
