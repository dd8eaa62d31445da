#!/bin/bash
# The newest Python and torch that leanstep supports, with that torch's Triton. It takes 6 GB.
source "$(dirname "$0")/common.sh"
python=$environment/bin/python

set_up() {
    create "$environment" python=3.15
    uv pip install --python "$python" 'torch==2.16.*' transformers accelerate lightning \
        "${test_tools[@]}" "${other_optimizers[@]}" --editable "$root"
}

set_up_once
exec "$python" "$@"
