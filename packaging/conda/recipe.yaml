package:
  name: nccl-weft
  version: "0.1.0"

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    # Conda's compilers name the target, which moves Cargo's output. This is a native build.
    - unset CARGO_BUILD_TARGET
    - make install-library install-program PREFIX="$PREFIX"

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ compiler('rust') }}
    - ${{ stdlib('c') }}
    - make
  run_exports:
    - ${{ pin_subpackage('nccl-weft', upper_bound='x') }}

tests:
  - script:
      - test -f "$PREFIX/include/weft.h"
      - test -f "$PREFIX/include/weft_net.h"
      - test -f "$PREFIX/lib/libweft.so"
      - test -f "$PREFIX/lib/libweft.so.0"
      - test -f "$PREFIX/lib/libnccl-net-weft.so"
      - test -f "$PREFIX/lib/librccl-net-weft.so"
      - test ! -e "$PREFIX/lib/libnccl-net.so"
      - test ! -e "$PREFIX/lib/librccl-net.so"
      - test -z "$(find "$PREFIX/lib" -name '*weft*.a')"
      - weft bench --plugin "$PREFIX/lib/libnccl-net-weft.so" -b 8 -e 1M -f 64 --rounds 1

about:
  summary: A network plugin for NCCL, over TCP and RDMA
  license: Apache-2.0 OR MIT
  license_file:
    - LICENSE-APACHE
    - LICENSE-MIT
    - dist/share/third-party-licenses.txt
