# Each test_*.cpp, and each example, is one program.

find_package(Eigen3 CONFIG QUIET)
file(GLOB tests CONFIGURE_DEPENDS test_*.cpp)
file(GLOB examples CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cpp/examples/*.cpp")

foreach(source IN LISTS tests examples)
  get_filename_component(name "${source}" NAME_WE)
  if(name MATCHES "eigen" AND NOT TARGET Eigen3::Eigen)
    message(STATUS "Eigen was not found, so the example ${name} is not built.")
    continue()
  endif()
  add_executable(${name} "${source}")
  gramfit_configure(${name})
  target_compile_definitions(${name} PRIVATE GRAMFIT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  target_link_libraries(${name} PRIVATE gramfit::gramfit Threads::Threads
                                        $<TARGET_NAME_IF_EXISTS:Eigen3::Eigen>)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

set(consumer "${CMAKE_COMMAND}" "-DCOMPILER=${CMAKE_CXX_COMPILER}")
set(script -P "${CMAKE_CURRENT_SOURCE_DIR}/consumer/run.cmake")
add_test(NAME consumer_of_install
         COMMAND ${consumer} "-DBUILD=${PROJECT_BINARY_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/install" ${script})
add_test(NAME consumer_of_source
         COMMAND ${consumer} "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/source" ${script})
