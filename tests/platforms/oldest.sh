#!/bin/bash
# The oldest release of everything that leanstep supports, beside Colab's numba.
source "$(dirname "$0")/common.sh"
python=$environment/bin/python
# Triton 3.4 brings no linker for AMD's GPUs.
export TRITON_HIP_LLD_PATH=$environment/bin/ld.lld

set_up() {
    create "$environment" python=3.10 pytorch-cpu=2.8 numpy=1.24 pip lld
    # transformers 4.54 takes no older safetensors.
    uv pip install --python "$python" llvmlite==0.44.0 numba==0.61.0 psutil==5.9.0 \
        safetensors==0.4.3 wrapt==1.14.1 transformers==4.54.0 accelerate==1.6.0 lightning \
        "${test_tools[@]}"
    uv pip install --python "$python" --no-deps triton==3.4.0 "${other_optimizers[@]}"

    # Installing leanstep as a user does must leave all of these as they are.
    uv pip freeze --python "$python" > "$environment/pins.txt"
    "$python" -m pip install --quiet --root-user-action=ignore --editable "$root"
    uv pip freeze --python "$python" --exclude-editable | diff "$environment/pins.txt" -
}

set_up_once
exec "$python" "$@"
