cmake_minimum_required(VERSION 3.18)
project(tilemul VERSION 0.1.0 LANGUAGES C CXX)

option(TILEMUL_PYTHON "Build the Python extension" ${SKBUILD})
option(TILEMUL_WERROR "Treat warnings as errors" OFF)
set(TILEMUL_ISAS "" CACHE STRING "Instruction sets to build (default: all of the architecture)")
set(TILEMUL_SIMDE "" CACHE PATH "Emulate AVX-512 with the SIMDe headers in this folder")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(TILEMUL_WARNINGS -Wall -Wextra $<$<BOOL:${TILEMUL_WERROR}>:-Werror>)

add_subdirectory(core)
if(TILEMUL_PYTHON)
  add_subdirectory(binding)
endif()
