# Builds for Windows x86-64 with Zig's Clang (`pip install ziglang`), on Windows or on any other system.
if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()

find_program(ZIG NAMES python-zig zig NAMES_PER_DIR REQUIRED)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
set(CMAKE_C_COMPILER ${ZIG} cc -target x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target x86_64-windows-gnu)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar rcs <TARGET> <OBJECTS>")
set(CMAKE_RC_COMPILER ${ZIG})  # CMake wants one, though there are no resources
# Zig writes debug information unless it is told not to. It also builds its C++ library anew, for a
# minute or two, for each mode in which it links, so CMake's probes use the same one.
set(CMAKE_C_FLAGS_INIT "-g0 -O2")
set(CMAKE_CXX_FLAGS_INIT "-g0 -O2")
