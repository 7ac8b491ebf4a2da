#!/bin/sh
# Builds the stand-in unless it is current, and prints its folder. In that folder, all/ has the
# driver and every library, and driver/ has the driver alone. Exits with 77 if a tool is missing.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
for tool in rustc cc flock sha256sum; do
    command -v "$tool" >/dev/null || { echo "the stand-in needs $tool" >&2; exit 77; }
done

base=${CARGO_TARGET_DIR:-$here/../../target}/stand-in
mkdir -p "$base"
emulator=$here/../../crates/ptx/src
key=$({ echo "$here"; cat "$here"/*.rs "$emulator"/*.rs "$emulator"/*/*.rs "$0"; } | sha256sum | cut -c1-16)
out=$(cd "$base" && pwd)/$key

exec 9>"$base/lock"
flock 9
if [ ! -e "$out/libstand_in.so" ]; then
    mkdir -p "$out/all" "$out/driver" "$out/cache"
    for name in all/libcuda.so all/libcuda.so.1 all/libnvrtc.so all/libcublas.so all/libnccl.so \
        driver/libcuda.so driver/libcuda.so.1; do
        ln -sf ../libstand_in.so "$out/$name"
    done
    rustc "$emulator/lib.rs" -o "$out/libgpu_futures_ptx.rlib" \
        --edition 2024 --crate-name gpu_futures_ptx --crate-type rlib -C opt-level=1 -C panic=abort
    # The library keeps threads and an exit handler, so it must never be unloaded.
    STAND_IN_CACHE=$out/cache rustc "$here/lib.rs" -o "$out/partial.so" \
        --edition 2024 --crate-name stand_in --crate-type cdylib \
        --extern gpu_futures_ptx="$out/libgpu_futures_ptx.rlib" \
        -C opt-level=1 -C panic=abort -C strip=debuginfo -C link-arg=-Wl,-z,nodelete
    mv "$out/partial.so" "$out/libstand_in.so"
fi
echo "$out"
