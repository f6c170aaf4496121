cmake_minimum_required(VERSION 3.16)
project(example C)

find_package(Weft 0.1 CONFIG REQUIRED)
add_executable(example ../../../collectives/examples/average.c)
target_link_libraries(example PRIVATE Weft::weft)
