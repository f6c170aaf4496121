#!/bin/bash
# What the routes check. `verify` sets root, target, version, scratch and work.
# shellcheck disable=SC2154

fail() {
  echo "$*" >&2
  exit 1
}

# fails_saying TEXT COMMAND...
fails_saying() {
  local output
  if output=$("${@:2}" 2>&1); then fail "this should have failed: ${*:2}"; fi
  [[ $output == *"$1"* ]] || fail "expected '$1' in: $output"
}

# `weft bench` checks every message, and fails if one is wrong.
bench=(bench -b 8 -e 4M -f 32 --rounds 1 --time 10ms)

# moves_data LIBRARY WEFT...: `weft run` selects exactly LIBRARY, which then carries traffic.
# So does the file beside it that has RCCL's name.
moves_data() {
  local library=$1 selected
  shift
  [[ $("$@" --version) == "weft $version" ]] || fail "weft is not version $version"
  selected=$("$@" run -- printenv NCCL_NET_PLUGIN)
  [[ $selected == "$library" ]] || fail "weft run selects $selected, not $library"
  "$@" "${bench[@]}" --plugin "$library"
  "$@" "${bench[@]}" --plugin "${library%/*}/librccl-net-weft.so"
}

# wheel_works VENV
wheel_works() {
  local library
  library=$(echo "$1"/lib/python3*/site-packages/nccl_weft/lib/libnccl-net-weft.so)
  [[ -f ${library%/lib/*}/py.typed ]] || fail "the module is not marked as typed"
  moves_data "$library" "$1/bin/weft"
  diff <("$1/bin/weft" run -- env | grep ^NCCL_ | sort) \
    <("$1/bin/python" -c 'import nccl_weft, os; nccl_weft.enable(); os.system("env")' |
      grep ^NCCL_ | sort)
  # The job ignores no more signals than it would without the Python launcher.
  diff <(env --default-signal grep SigIgn /proc/self/status) \
    <(env --default-signal "$1/bin/weft" run -- grep SigIgn /proc/self/status)
}

example=$root/collectives/examples/average.c

# averages COMMAND...: two ranks of the example agree on the right result.
averages() {
  local -x WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT
  MASTER_PORT=$(python3 -c 'import socket
print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  RANK=1 "$@" &
  local second=$! said
  said=$(RANK=0 "$@") || true
  wait $second
  [[ $said == "the average of 2 ranks is 0.5" ]] || fail "the example said: $said"
}

# example_runs PREFIX PROGRAM: it works, through the libweft under PREFIX.
example_runs() {
  ldd "$2" | grep "libweft.so.0 => $1/"
  averages "$2"
}

# through_pkg_config PREFIX
through_pkg_config() {
  local -x PKG_CONFIG_LIBDIR=$1/lib/pkgconfig
  pkg-config --exact-version="$version" weft
  [[ -f $(pkg-config --variable=plugin weft) ]] || fail "weft.pc names no plugin"
  # shellcheck disable=SC2046 # The flags are several words.
  cc -Wall -Werror -o by-pkg-config "$example" $(pkg-config --cflags --libs weft)
  LD_LIBRARY_PATH=$1/lib example_runs "$1" ./by-pkg-config
}

# build_with_cmake CMAKE_ARGUMENT...: makes by-cmake/example.
build_with_cmake() {
  cmake -S "$root/tests/packages/consumer" -B by-cmake "$@"
  cmake --build by-cmake
}

# Prints the URL of a repository whose one commit is the working tree.
git_url() {
  local repository=$scratch/repository
  if [[ ! -d $repository ]]; then
    "$root/tools/copy-source" "$repository"
    git -C "$repository" init --quiet
    git -C "$repository" add --all
    git -C "$repository" -c user.name=test -c user.email=test@localhost commit --quiet -m Snapshot
  fi
  echo "file://$repository"
}

# Prints the mirror from which apt takes Debian's release CODENAME.
debian_mirror() {
  local query=(apt-get indextargets --format "\$(REPO_URI)" "Origin: Debian" "Codename: $1") mirrors
  [[ $("${query[@]}") ]] || apt-get -qq update >&2 || true
  mirrors=$("${query[@]}")
  [[ $mirrors ]] || fail "apt has no source for Debian $1"
  echo "${mirrors%%$'\n'*}"
}
