#!/bin/sh
# Builds and tests a small project with CMake and with Meson, on Ninja and ccache.
set -eu
export HOME=/tmp
mkdir /tmp/project
cd /tmp/project
echo 'int main(void) { return 0; }' >main.c
cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.20)
project(small C)
enable_testing()
add_executable(small main.c)
add_test(NAME small COMMAND small)
install(TARGETS small)
END
cat >meson.build <<'END'
project('small', 'c')
test('small', executable('small', 'main.c', install: true))
END

cmake -G Ninja -B cmake -DCMAKE_C_COMPILER_LAUNCHER=ccache
ninja -C cmake
ninja -C cmake clean
cmake --build cmake
ctest --test-dir cmake --no-tests=error
cmake --install cmake --prefix /tmp/installed
ccache --print-stats
ccache --cleanup

meson setup --prefix /tmp/installed meson
meson test -C meson
meson install -C meson
