file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/microkernels/.*/[^/]*$")  # compiled once for each instruction set
if(WIN32)
  list(FILTER sources EXCLUDE REGEX "/platform/posix/[^/]*$")
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT MINGW)
    # MSVC lacks GCC's extensions, and MinGW's GCC misaligns the vectors that it spills.
    message(FATAL_ERROR "On Windows, build with --toolchain cmake/windows.cmake (docs/building.md)")
  endif()
else()
  list(FILTER sources EXCLUDE REGEX "/platform/windows/[^/]*$")
endif()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|amd64|AMD64)$")
  set(all_isas avx512 avx2 generic)
elseif(processor MATCHES "^(aarch64|arm64)$")
  set(all_isas neon generic)
else()
  set(all_isas generic)
endif()
if(NOT TILEMUL_ISAS)
  set(TILEMUL_ISAS ${all_isas})
elseif(TILEMUL_ISAS STREQUAL "host")
  list(GET all_isas 0 TILEMUL_ISAS)
  if(TILEMUL_ISAS STREQUAL "avx512")
    try_run(status compiled ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/tools/host_isas.c
            RUN_OUTPUT_VARIABLE TILEMUL_ISAS)
    if(NOT compiled OR NOT status EQUAL 0)
      message(FATAL_ERROR "Cannot tell this processor's instruction set; name it in TILEMUL_ISAS")
    endif()
  endif()
endif()
message(STATUS "Instruction sets: ${TILEMUL_ISAS}")
set(TILEMUL_ISAS ${TILEMUL_ISAS} PARENT_SCOPE)

# The drivers share out their work alike for every type, so ThreadSanitizer watches only the float32
# kernels. AddressSanitizer skips the three families that repeat float32's templates. What they skip
# is compiled as in any build, and can come from a compiler's cache.
file(GLOB families CONFIGURE_DEPENDS microkernels/families/*.cpp)
file(GLOB sanitized CONFIGURE_DEPENDS microkernels/isa/*.cpp)
list(APPEND sanitized ${families})
if(TILEMUL_SANITIZE STREQUAL "thread")
  list(FILTER sanitized INCLUDE REGEX "/singles\\.cpp$")
else()
  list(FILTER sanitized EXCLUDE REGEX "/(doubles|complexes|integers)\\.cpp$")
endif()
if(TILEMUL_SANITIZE)
  set_property(SOURCE ${sanitized} PROPERTY COMPILE_OPTIONS ${sanitizer_flags} -O1)
endif()
if(TILEMUL_SANITIZE MATCHES "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Checks of addresses only, and as calls: with all checks inline the kernels take ages to compile.
  set_property(SOURCE ${sanitized} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=undefined
               -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0)
endif()
set(kernel_flags -O2)  # they are unrolled by hand; -O3 would only make them larger
if(TILEMUL_IS_EMULATED AND TILEMUL_TESTS)
  set(kernel_flags -O1)  # nothing is timed there
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
# GCC 12 warns of the undefined halves that its own AVX-512 intrinsics start from.
set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
# GCC's first scheduling pass hoists the loads of every row, and spills sums to make room.
set(neon_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
if(TILEMUL_SIMDE)
  # Only for tests, and even at -O1 it compiles three times as long.
  set(avx512_flags ${avx2_flags} -isystem${TILEMUL_SIMDE} -Wno-psabi -Og
      -DTILEMUL_EMULATE_AVX512)
  list(APPEND definitions TILEMUL_EMULATE_AVX512)
endif()
# No fused multiply-add but those written: an edge tile must round as a full one does.
set(flags ${TILEMUL_WARNINGS} -ffp-contract=off
    $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
foreach(isa IN LISTS TILEMUL_ISAS)
  string(TOUPPER ${isa} name)
  list(APPEND definitions TILEMUL_HAS_${name})
  add_library(${isa} OBJECT ${families} microkernels/isa/${isa}_k_packs.cpp)
  set_target_properties(${isa} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  if(TILEMUL_SANITIZE)
    set_property(TARGET ${isa} PROPERTY COMPILE_OPTIONS)
  endif()
  target_include_directories(${isa} PRIVATE .)
  target_compile_definitions(${isa} PRIVATE TILEMUL_SET=${isa}
                             TILEMUL_SET_HEADER="microkernels/isa/${isa}.h")
  target_compile_options(${isa} PRIVATE ${flags} ${kernel_flags} ${${isa}_flags} -fno-math-errno)
  list(APPEND kernels $<TARGET_OBJECTS:${isa}>)
endforeach()
set_property(SOURCE microkernels/dispatch.cpp operand/scans.cpp PROPERTY COMPILE_DEFINITIONS ${definitions})
if(TILEMUL_AMX_MODEL)
  set_property(SOURCE microkernels/dispatch.cpp microkernels/isa/avx512_k_packs.cpp APPEND
               PROPERTY COMPILE_DEFINITIONS TILEMUL_AMX_MODEL="../../../tests/native/amx_model.h")
endif()
set_property(SOURCE capi/library.cpp PROPERTY COMPILE_DEFINITIONS
             TILEMUL_VERSION="${PROJECT_VERSION}")

find_package(Threads REQUIRED)
add_library(tilemul SHARED ${sources} ${kernels})
compile_by_folder(tilemul ${sources})
add_library(tilemul::tilemul ALIAS tilemul)
target_include_directories(tilemul PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                           $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/capi/include>)
target_compile_options(tilemul PRIVATE ${flags})
target_link_libraries(tilemul PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Workers outlive a dlclose.
  target_link_options(tilemul PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
endif()
# The C interface is all that users may call. The binding, the tests and libtilemul_cuda also call
# the core's C++ functions.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT (SKBUILD OR TILEMUL_TESTS OR TILEMUL_CUDA))
  target_link_options(tilemul PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/capi/exports.map)
elseif(WIN32)
  target_compile_definitions(tilemul PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN)
  target_compile_options(tilemul PRIVATE -fvisibility-inlines-hidden)
  target_link_options(tilemul PRIVATE LINKER:--export-all-symbols)
  set_target_properties(tilemul PROPERTIES IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
endif()

if(SKBUILD)
  # Windows finds a DLL only beside the module that needs it.
  install(TARGETS tilemul LIBRARY DESTINATION tilemul/lib RUNTIME DESTINATION tilemul
          ARCHIVE DESTINATION tilemul)
  install(FILES capi/include/tilemul.h DESTINATION tilemul/include)
else()
  include(CMakePackageConfigHelpers)
  include(GNUInstallDirs)
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tilemul)
  install(TARGETS tilemul EXPORT tilemul-config INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES capi/include/tilemul.h TYPE INCLUDE)
  install(EXPORT tilemul-config NAMESPACE tilemul:: DESTINATION ${package})
  # The C interface only grows, so any later version will do.
  write_basic_package_version_file(tilemul-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tilemul-config-version.cmake DESTINATION ${package})
endif()
