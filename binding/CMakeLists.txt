find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT TILEMUL_NUMPY_INCLUDE)  # a build for another system names the headers of NumPy there
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import numpy; print(numpy.get_include())"
                  OUTPUT_VARIABLE TILEMUL_NUMPY_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
set(nanobind_DIR ${nanobind_ROOT})  # not the cached one: an isolated build's folder is gone
find_package(nanobind CONFIG REQUIRED)

if(WIN32)  # before 3.12, Python's headers define this only for MSVC, and else assume 32 bits
  add_compile_definitions(MS_WIN64=)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(TILEMUL_SANITIZE)
  set(keep_symbols NOSTRIP)  # for the stack traces in reports
endif()
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${keep_symbols} ${sources})
compile_by_folder(_native ${sources})
target_include_directories(_native PRIVATE .)
target_include_directories(_native SYSTEM PRIVATE ${TILEMUL_NUMPY_INCLUDE})
target_compile_options(_native PRIVATE ${TILEMUL_WARNINGS})
target_link_libraries(_native PRIVATE tilemul ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES
                      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/lib")
install(TARGETS _native LIBRARY DESTINATION tilemul)

# The generator imports the module. Where that cannot be done, the installation goes without a stub.
if(TILEMUL_TARGET_PYTHON)  # a command that runs the other system's Python
  set(Python_EXECUTABLE ${TILEMUL_TARGET_PYTHON})
endif()
if((TILEMUL_TARGET_PYTHON OR NOT CMAKE_CROSSCOMPILING) AND NOT TILEMUL_SANITIZE)
  nanobind_add_stub(_native_stub INSTALL_TIME MODULE _native OUTPUT tilemul/_native.pyi
                    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
                    PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)
endif()
