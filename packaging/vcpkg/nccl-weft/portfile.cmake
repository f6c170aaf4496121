# An overlay port: it builds the checkout that holds it.
vcpkg_check_linkage(ONLY_DYNAMIC_LIBRARY)
# One build serves both configurations, since the interface is plain C.
set(VCPKG_BUILD_TYPE release)
set(VCPKG_POLICY_MISMATCHED_NUMBER_OF_BINARIES enabled)

string(REGEX MATCH "^[^-]+" host_architecture "${HOST_TRIPLET}")
if(NOT VCPKG_TARGET_ARCHITECTURE STREQUAL host_architecture)
  message(FATAL_ERROR "${PORT} does not cross-compile: build it on ${VCPKG_TARGET_ARCHITECTURE}.")
endif()
find_program(CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT CARGO)
  message(FATAL_ERROR "${PORT} is written in Rust: install Rust, with cargo on the path.")
endif()

set(SOURCE_PATH "${CURRENT_BUILDTREES_DIR}/src")
file(REMOVE_RECURSE "${SOURCE_PATH}")
vcpkg_execute_required_process(
  COMMAND "${CURRENT_PORT_DIR}/../../../tools/copy-source" "${SOURCE_PATH}"
  WORKING_DIRECTORY "${CURRENT_PORT_DIR}"
  LOGNAME "copy-${TARGET_TRIPLET}")
vcpkg_execute_build_process(
  COMMAND make program install-library "CARGO=${CARGO}" "PREFIX=${CURRENT_PACKAGES_DIR}"
          "CMAKEDIR=${CURRENT_PACKAGES_DIR}/share/weft"
  WORKING_DIRECTORY "${SOURCE_PATH}"
  LOGNAME "install-${TARGET_TRIPLET}")
vcpkg_fixup_pkgconfig()

# `weft run` looks for the plugin beside itself.
file(COPY "${SOURCE_PATH}/dist/bin/weft" "${SOURCE_PATH}/dist/lib/libnccl-net-weft.so"
          "${SOURCE_PATH}/dist/lib/librccl-net-weft.so"
     DESTINATION "${CURRENT_PACKAGES_DIR}/tools/${PORT}")
file(INSTALL "${CURRENT_PORT_DIR}/usage" DESTINATION "${CURRENT_PACKAGES_DIR}/share/${PORT}")
file(GLOB licenses "${CURRENT_PACKAGES_DIR}/share/doc/weft/*")
vcpkg_install_copyright(FILE_LIST ${licenses})
file(REMOVE_RECURSE "${CURRENT_PACKAGES_DIR}/share/doc")
