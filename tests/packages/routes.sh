#!/bin/bash
# One function for each way of installing Weft. Each starts in its own empty directory, $work.
# shellcheck disable=SC2154

# The routes that compile a copy of the source share the builds of its dependencies.
from_source=$target/from-source

route_install() {
  local prefix=$work/prefix
  make -C "$root" install PREFIX="$prefix" DESTDIR="$work/stage"
  [[ ! -e $prefix ]] || fail "make install wrote outside DESTDIR"
  mv "$work/stage/$prefix" "$prefix"
  [[ -z $(find stage ! -type d) ]] || fail "make install wrote outside PREFIX"
  moves_data "$prefix/lib/libnccl-net-weft.so" prefix/bin/weft
  through_pkg_config "$prefix"

  PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig PATH=$prefix/bin:$PATH \
    bash -ec 'weft new acme --lang c && make -C acme test'

  mv prefix moved
  build_with_cmake -DCMAKE_PREFIX_PATH="$work/moved"
  example_runs "$work/moved" by-cmake/example
}

route_deb() {
  make -C "$root" deb
  local debs=("$root"/dist/packages/{libweft0,libweft-dev,weft}_"$version"_*.deb)
  lintian --fail-on error "$target"/deb/*.changes

  # The symbols file is what notices a lost function, so see that it does.
  local source=$target/deb/nccl-weft
  echo " weft_vanished@Base 0" >>"$source/debian/libweft0.symbols"
  fails_saying "disappeared" env -C "$source" debian/rules override_dh_makeshlibs

  local codename mirror libdir
  codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  mirror=$(debian_mirror "$codename")
  libdir=/usr/lib/$(dpkg-architecture --query DEB_HOST_MULTIARCH)
  debootstrap --variant=minbase "$codename" bare "$mirror"
  local in_bare=(unshare --mount-proc --root="$work/bare")
  cp "${debs[@]}" bare/tmp
  "${in_bare[@]}" sh -c 'dpkg --install /tmp/*.deb'
  [[ -z $(find bare -name 'libcuda*' -o -name 'libibverbs*' -o -name 'libfabric*' \
    -o -name 'libuc[pt].*' -o -name 'libnccl-net.so*') ]] || fail "the root is not bare"
  moves_data "$libdir/libnccl-net-weft.so" "${in_bare[@]}" weft
  "${in_bare[@]}" weft "${bench[@]}" --plugin weft
  ls bare/usr/share/{man/man1/weft{,-run}.1.gz,bash-completion/completions/weft}

  # The root has no compiler, so the example is built from outside it.
  # shellcheck disable=SC2046 # The flags are several words.
  cc -Wall -Werror -o bare/tmp/example "$example" -Ibare/usr/include -L"bare$libdir" \
    $(PKG_CONFIG_LIBDIR=bare$libdir/pkgconfig pkg-config --libs-only-l weft)
  averages "${in_bare[@]}" /tmp/example
  build_with_cmake -DCMAKE_PREFIX_PATH="$work/bare"
  example_runs "$work/bare" by-cmake/example

  "${in_bare[@]}" dpkg --purge weft libweft-dev libweft0
  [[ -z $(find bare/usr bare/etc -iname '*weft*') ]] || fail "purging left files behind"
}

route_wheel() {
  make -C "$root" wheel
  local wheel
  wheel=$root/dist/packages/nccl_weft-$version-py3-none-manylinux_2_28_$(uname -m).whl
  python3 -m venv venv
  venv/bin/pip install --no-index "$wheel"
  wheel_works "$work/venv"

  # This refuses a wheel whose files need more than its tag allows.
  "$target/wheel-tools/bin/auditwheel" show "$wheel" | tr '\n' ' ' |
    grep -E 'consistent with the following platform tag: +"manylinux_2_(1[0-9]|2[0-8])_'
  readelf --dynamic venv/lib/python3*/site-packages/nccl_weft/lib/*.so | grep NODELETE
}

route_pip_git() {
  local url
  url=$(git_url)
  python3 -m venv venv
  CARGO_TARGET_DIR=$from_source venv/bin/pip install "git+$url"
  wheel_works "$work/venv"
}

route_cargo_install() {
  local url
  url=$(git_url)
  # Cargo never checks its own git checkouts for changes, so a shared build could be a stale one.
  cargo install --locked --git "$url" --root . --target-dir "$work/target" nccl-weft-cli
  bin/weft "${bench[@]}"
  bin/weft check
  bin/weft collective all-reduce --ranks 3 -b 8 -e 1M -f 64
  fails_saying "pip install" bin/weft run -- true
  # With no plugin to select, the doctor finds exactly that wrong.
  fails_saying "installs no library" bin/weft doctor
}

route_conda() {
  make -C "$root" conda
  "$root/tools/conda-environment" <(echo "file://$target/conda/output::nccl-weft") "$work/env"
  moves_data "$work/env/lib/libnccl-net-weft.so" env/bin/weft
  through_pkg_config "$work/env"
  local package
  package=$(sed -n 's/.*"extracted_package_dir": "\([^"]*\)".*/\1/p' env/conda-meta/nccl-weft-*.json)
  grep "nccl-weft >=$version" "$package/info/run_exports.json"
}

route_vcpkg() {
  make -C "$root" "$target/conda-tools/installed"
  local tools=$target/conda-tools triplet
  triplet=$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/')-linux
  export VCPKG_ROOT=$tools/share/vcpkg VCPKG_FORCE_SYSTEM_BINARIES=1 VCPKG_DISABLE_METRICS=1
  export PATH=$PATH:$tools/bin CARGO_TARGET_DIR=$from_source
  local install=(vcpkg install --overlay-ports="$root/packaging/vcpkg" --binarysource=clear
    --host-triplet="$triplet" --x-install-root="$work/installed" --downloads-root="$work/downloads"
    --x-buildtrees-root="$work/buildtrees" --x-packages-root="$work/packages")
  fails_saying "only supported on" "${install[@]}" nccl-weft:x64-osx
  "${install[@]}" --enforce-port-checks "nccl-weft:$triplet" | tee install.log ||
    { tail -n 30 buildtrees/nccl-weft/*.log && false; }
  grep "Weft::weft" install.log

  local prefix=$work/installed/$triplet
  moves_data "$prefix/tools/nccl-weft/libnccl-net-weft.so" "$prefix/tools/nccl-weft/weft"
  through_pkg_config "$prefix"
  build_with_cmake -DCMAKE_TOOLCHAIN_FILE="$VCPKG_ROOT/scripts/buildsystems/vcpkg.cmake" \
    -DVCPKG_INSTALLED_DIR="$work/installed" -DVCPKG_TARGET_TRIPLET="$triplet"
  example_runs "$prefix" by-cmake/example
}
