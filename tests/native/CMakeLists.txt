find_package(doctest 2.4.9 REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(tests ${sources})
list(FILTER sources EXCLUDE REGEX "/test_[^/]*$")
list(FILTER tests INCLUDE REGEX "/test_(${TILEMUL_TEST_FILES})\\.cpp$")
add_executable(tilemul_tests ${sources} ${tests})
target_compile_options(tilemul_tests PRIVATE ${TILEMUL_WARNINGS} -O1)
target_compile_definitions(tilemul_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(tilemul_tests PRIVATE tilemul doctest::doctest Threads::Threads)
set_property(SOURCE main.cpp PROPERTY COMPILE_OPTIONS -O0)  # doctest's own code

if(TILEMUL_SANITIZE)
  # UBSan is for the library: the tests' own arithmetic would only take longer to compile.
  target_compile_options(tilemul_tests PRIVATE -fno-sanitize=undefined)
endif()
if(TILEMUL_SIMDE OR CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(tilemul_tests PRIVATE TILEMUL_IS_EMULATED)
elseif(TILEMUL_SANITIZE STREQUAL "thread")  # which is as slow
  set_property(SOURCE test_attention.cpp PROPERTY COMPILE_DEFINITIONS TILEMUL_IS_EMULATED)
endif()

# Each test_NAME.cpp runs once for each instruction set, as the test ISA.NAME.
list(TRANSFORM tests REPLACE ".*/test_(.*)\\.cpp" "\\1" OUTPUT_VARIABLE names)
foreach(isa IN LISTS TILEMUL_ISAS)
  foreach(name IN LISTS names)
    add_test(NAME ${isa}.${name} COMMAND tilemul_tests --source-file=*/test_${name}.cpp)
    set_tests_properties(${isa}.${name} PROPERTIES ENVIRONMENT TILEMUL_ISA=${isa}
                         SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
  endforeach()
endforeach()
add_test(NAME example COMMAND c_interface)
