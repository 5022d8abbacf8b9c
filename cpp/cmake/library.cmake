# The target gramfit::gramfit. It passes on only its headers, C++20 and the thread library.

set(root "${PROJECT_SOURCE_DIR}/cpp")

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" GRAMFIT_X86)

function(gramfit_configure target)
  target_compile_definitions(${target} PRIVATE GRAMFIT_X86=$<BOOL:${GRAMFIT_X86}>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/cpp/src")
  # Double-double arithmetic needs every rounding as written, whatever flags the parent project has.
  target_compile_options(${target} PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno
                                           -Wall -Wextra -Wpedantic $<$<BOOL:${GRAMFIT_STRICT}>:-Werror>)
  # A parent project with no build type would otherwise get kernels that are 50 times slower.
  target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O3>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF)
  if(GRAMFIT_PYTHON)
    set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  endif()
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS "${root}/src/api/*.cpp" "${root}/src/solvers/*.cpp"
                                         "${root}/src/core/*.cpp" "${root}/src/runtime/*.cpp")
file(GLOB kernel_sources CONFIGURE_DEPENDS "${root}/src/kernels/*.cpp")

if(GRAMFIT_PYTHON)
  add_library(gramfit STATIC ${core_sources})
else()
  add_library(gramfit ${core_sources})
endif()
add_library(gramfit::gramfit ALIAS gramfit)
gramfit_configure(gramfit)
include(GNUInstallDirs)
target_include_directories(gramfit PUBLIC "$<BUILD_INTERFACE:${root}/include>"
                                          "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(gramfit PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
find_package(Threads REQUIRED)
target_link_libraries(gramfit PRIVATE Threads::Threads)

# The same kernel sources, once for each instruction set.
function(gramfit_add_kernels isa)
  add_library(gramfit_${isa} OBJECT ${kernel_sources})
  gramfit_configure(gramfit_${isa})
  target_compile_definitions(gramfit_${isa} PRIVATE GRAMFIT_TARGET=${isa})
  target_compile_options(gramfit_${isa} PRIVATE ${ARGN})
  set_target_properties(gramfit_${isa} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_sources(gramfit PRIVATE $<TARGET_OBJECTS:gramfit_${isa}>)
endfunction()

if(GRAMFIT_X86)
  # Each object gets exactly its own set, even below a parent project's -march=native.
  gramfit_add_kernels(portable -mno-avx)
  gramfit_add_kernels(avx2 -mavx2 -mfma -mno-avx512f)
  gramfit_add_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  target_compile_options(gramfit PRIVATE -mno-avx)
  if(GRAMFIT_PYTHON)
    add_compile_options(-mno-avx)
  endif()
else()
  gramfit_add_kernels(portable)
endif()
