# Builds and runs the consumer. cmake -DBUILD=<gramfit's build directory> -DWORK=<scratch> -P run.cmake
# installs that build and moves the install. With -DSOURCE=<checkout> instead, it builds a shared
# library by add_subdirectory, under flags that would break double-double arithmetic if they reached it.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

if(SOURCE)
  set(settings "-DGRAMFIT_SOURCE=${SOURCE}" -DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_TYPE=Debug
               "-DCMAKE_CXX_FLAGS=-ffast-math -march=native")
else()
  file(REMOVE_RECURSE "${WORK}")
  run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${WORK}/installed")
  file(RENAME "${WORK}/installed" "${WORK}/moved")
  set(settings "-DCMAKE_PREFIX_PATH=${WORK}/moved")
endif()
run("${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_LIST_DIR}" -B "${WORK}/build"
    "-DCMAKE_CXX_COMPILER=${COMPILER}" ${settings})
run("${CMAKE_COMMAND}" --build "${WORK}/build" --parallel 2)
run("${WORK}/build/consumer")
