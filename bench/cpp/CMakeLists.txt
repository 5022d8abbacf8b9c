# gramfit and its C++ peers in one module, which `python -m bench cpp` builds, loads and times.
cmake_minimum_required(VERSION 3.20)
project(gramfit_bench LANGUAGES CXX)

set(BENCH_ARCH native CACHE STRING "The -march of the peers")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(../.. gramfit)

add_library(implementations MODULE timer.cpp gramfit.cpp)
set_target_properties(implementations PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
target_compile_options(implementations PRIVATE -O3 -march=${BENCH_ARCH})
target_link_libraries(implementations PRIVATE gramfit::gramfit)

find_package(OpenMP)
find_package(Eigen3 NO_MODULE)
if(OpenMP_CXX_FOUND AND Eigen3_FOUND)
  target_sources(implementations PRIVATE eigen.cpp)
  target_link_libraries(implementations PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
endif()

# Armadillo's headers call OpenBLAS directly, whichever BLAS the system prefers.
find_package(Armadillo)
find_library(OPENBLAS openblas)
if(OpenMP_CXX_FOUND AND Armadillo_FOUND AND OPENBLAS)
  target_sources(implementations PRIVATE armadillo.cpp)
  target_include_directories(implementations SYSTEM PRIVATE ${ARMADILLO_INCLUDE_DIRS})
  target_compile_definitions(implementations PRIVATE ARMA_DONT_USE_WRAPPER ARMA_NO_DEBUG)
  target_link_libraries(implementations PRIVATE ${OPENBLAS} OpenMP::OpenMP_CXX)
endif()
