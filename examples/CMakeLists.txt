# Builds the C example against an installed tilemul: cmake -S examples -B build/example
cmake_minimum_required(VERSION 3.18)
project(tilemul_example LANGUAGES C)

if(NOT TARGET tilemul::tilemul)
  find_package(tilemul 0.1 REQUIRED)
endif()
add_executable(c_interface c_interface.c)
target_link_libraries(c_interface PRIVATE tilemul::tilemul)
