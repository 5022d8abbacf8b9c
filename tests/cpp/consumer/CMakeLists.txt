# A project of a user's, which takes gramfit from an install or, with GRAMFIT_SOURCE, from source.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(GRAMFIT_SOURCE)
  add_subdirectory("${GRAMFIT_SOURCE}" gramfit)
else()
  find_package(gramfit 0.1 CONFIG REQUIRED)
endif()

foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS LINK_OPTIONS)
  get_target_property(leaked gramfit::gramfit INTERFACE_${property})
  if(leaked)
    message(FATAL_ERROR "gramfit::gramfit leaks ${property}: ${leaked}")
  endif()
endforeach()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE gramfit::gramfit)
