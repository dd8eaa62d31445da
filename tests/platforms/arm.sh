#!/bin/bash
# aarch64 Linux under qemu, as a Graviton 2. With QEMU_CPU=max, the processor has SVE.
source "$(dirname "$0")/common.sh"
need qemu-aarch64-static "On Debian: apt-get install --no-install-recommends qemu-user-static"
python=$environment/bin/python-qemu

set_up() {
    create "$environment" --platform linux-aarch64 python=3.11 libstdcxx sysroot_linux-aarch64=2.28
    # Later releases of torch for aarch64 bring CUDA's libraries along.
    uv pip install --target "$environment/lib/python3.11/site-packages" --python-version 3.11 \
        --python-platform aarch64-manylinux_2_28 torch==2.10.0 "${test_tools[@]}" --editable "$root"

    # This becomes `sys.executable`, so that the processes that Python starts go through qemu too.
    cat > "$python" <<END
#!/bin/sh
exec qemu-aarch64-static -L "$environment/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$environment/lib" -0 "$python" "$environment/bin/python3.11" "\$@"
END
    chmod +x "$python"
}

set_up_once
QEMU_CPU=${QEMU_CPU:-neoverse-n1} exec "$python" "$@"
