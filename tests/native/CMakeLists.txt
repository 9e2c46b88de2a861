# A copy, as a compiler for another system must not search the folder of this one's headers.
find_file(DOCTEST_HEADER doctest/doctest.h PATHS /usr/include REQUIRED)
configure_file(${DOCTEST_HEADER} include/doctest/doctest.h COPYONLY)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(tests ${sources})
list(FILTER sources EXCLUDE REGEX "/test_[^/]*$")
list(FILTER tests INCLUDE REGEX "/test_(${TILEMUL_TEST_FILES})\\.cpp$")
add_executable(tilemul_tests ${sources} ${tests})
target_compile_options(tilemul_tests PRIVATE ${TILEMUL_WARNINGS} -O1)
target_compile_definitions(tilemul_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_include_directories(tilemul_tests SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
target_link_libraries(tilemul_tests PRIVATE tilemul Threads::Threads)
set_property(SOURCE main.cpp PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=undefined)  # doctest's own code

if(TILEMUL_SANITIZE)
  # UBSan is for the library: the tests' own arithmetic would only take longer to compile.
  target_compile_options(tilemul_tests PRIVATE -fno-sanitize=undefined)
endif()
if(TILEMUL_SIMDE OR TILEMUL_IS_EMULATED)
  target_compile_definitions(tilemul_tests PRIVATE TILEMUL_IS_EMULATED)
elseif(TILEMUL_SANITIZE STREQUAL "thread")  # which is as slow
  set_property(SOURCE test_attention.cpp PROPERTY COMPILE_DEFINITIONS TILEMUL_IS_EMULATED)
endif()

if(TILEMUL_AMX_MODEL)
  set_property(SOURCE test_k_packs.cpp PROPERTY COMPILE_DEFINITIONS TILEMUL_MODELS_AMX)
endif()

function(add_test_file label name)  # and then its environment
  add_test(NAME ${label}.${name} COMMAND tilemul_tests --source-file=*/test_${name}.cpp)
  set_tests_properties(${label}.${name} PROPERTIES ENVIRONMENT "${ARGN}"
                       SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

# Each test_NAME.cpp runs once for each instruction set, as the test ISA.NAME. Where an extension
# would hide the kernels of older processors, ISA-plain.NAME runs without it.
list(TRANSFORM tests REPLACE ".*/test_(.*)\\.cpp" "\\1" OUTPUT_VARIABLE names)
foreach(isa IN LISTS TILEMUL_ISAS)
  foreach(name IN LISTS names)
    add_test_file(${isa} ${name} TILEMUL_ISA=${isa})
    if(NOT isa STREQUAL "generic" AND name MATCHES "^(k_packs|quantized)$" AND NOT TILEMUL_SIMDE)
      add_test_file(${isa}-plain ${name} TILEMUL_ISA=${isa}
                    TILEMUL_DISABLE_CPU_FEATURES=avx_vnni,avx512_vnni,avx512_bf16,i8mm,bfmmla)
    endif()
  endforeach()
endforeach()
add_test(NAME example COMMAND c_interface)
