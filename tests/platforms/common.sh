# Shared by the scripts beside it. Each sets up one platform, once, and then runs that platform's
# Python with the script's arguments:
#
#     tests/platforms/windows.sh -m pytest tests/test_digests.py
#
# They need x86-64 Linux and micromamba. Everything is kept in $LEANSTEP_PLATFORMS.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
home=${LEANSTEP_PLATFORMS:-$root/out/platforms}
environment=$home/$(basename "$0" .sh)

export MAMBA_ROOT_PREFIX=$home/mamba UV_CACHE_DIR=$home/uv-cache
# Without cached bytecode, every process would compile torch anew.
unset PYTHONDONTWRITEBYTECODE

# What every platform's tests import.
test_tools=(pytest hypothesis expecttest)
# The optimizers that the tests of `leanstep run` replace.
other_optimizers=(bitsandbytes prodigyopt schedulefree torch-optimi)

need() {
    if ! command -v "$1" > /dev/null; then
        echo "$0 needs $1. $2" >&2
        exit 1
    fi
}

# Makes an environment from conda-forge's packages.
create() {
    micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge --prefix "$@"
}

uv() {
    [ -e "$home/tools/bin/uv" ] || create "$home/tools" uv
    "$home/tools/bin/uv" --quiet "$@"
}

# All that an environment depends on. It has one checkout installed, so that path is part of it.
recipe() {
    echo "$root"
    cat "$0" "${BASH_SOURCE[0]}" "$root/pyproject.toml" "$root/setup.py"
}

# Runs the script's `set_up`, unless that has succeeded since the recipe last changed.
set_up_once() {
    need micromamba "See https://mamba.readthedocs.io."
    if ! recipe | cmp -s - "$environment/.recipe"; then
        echo "Setting up $environment ..." >&2
        rm -rf "$environment"
        set_up >&2
        recipe > "$environment/.recipe"
    fi
}
