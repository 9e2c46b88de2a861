file(GLOB sources CONFIGURE_DEPENDS
     base/*.cpp capi/*.cpp kernels/*.cpp plan/*.cpp run/*.cpp sparse/*.cpp threads/*.cpp)

if(NOT TILEMUL_ISAS)
  set(TILEMUL_ISAS generic)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(PREPEND TILEMUL_ISAS avx512 avx2)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(PREPEND TILEMUL_ISAS neon)
  endif()
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
# GCC 12 warns of the undefined halves that its own AVX-512 intrinsics start from.
set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
if(TILEMUL_SIMDE)
  set(avx512_flags ${avx2_flags} -isystem${TILEMUL_SIMDE} -Wno-psabi)
  list(APPEND definitions TILEMUL_EMULATE_AVX512)
endif()
foreach(isa IN LISTS TILEMUL_ISAS)
  string(TOUPPER ${isa} name)
  list(APPEND definitions TILEMUL_HAS_${name})
  list(PREPEND sources simd/${isa}.cpp)  # the slowest to compile start first
  # Kernels are unrolled by hand; -O3 would only make them larger.
  set_source_files_properties(simd/${isa}.cpp PROPERTIES COMPILE_OPTIONS "-O2;${${isa}_flags}")
endforeach()

find_package(Threads REQUIRED)
add_library(tilemul SHARED ${sources})
target_include_directories(tilemul PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_definitions(tilemul PRIVATE ${definitions})
# No fused multiply-add but those written: an edge tile must round as a full one does.
target_compile_options(tilemul PRIVATE ${TILEMUL_WARNINGS} -ffp-contract=off
                       $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
target_link_libraries(tilemul PRIVATE Threads::Threads)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Workers outlive a dlclose.
  target_link_options(tilemul PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
endif()

if(SKBUILD)
  install(TARGETS tilemul LIBRARY DESTINATION tilemul/lib)
else()
  install(TARGETS tilemul)
endif()
