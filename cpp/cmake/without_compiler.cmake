# Sets compiler_works. Where it does not, a Python install goes on without the extension, and
# leaves the reason for show_config().

include(CheckLanguage)
check_language(CXX)
set(compiler_works FALSE)
set(reason "no working C++ compiler was found when gramfit was installed")
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  set(reason "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} could not compile C++20 with vector types when gramfit was installed")
  if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND "cxx_std_20" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
    file(WRITE "${PROJECT_BINARY_DIR}/probe.cpp" [[
      #include <algorithm>
      #include <bit>
      #include <numbers>
      #include <ranges>
      #include <span>
      int main() { int values[] = {0}; return std::ranges::max(std::span(values)); }
    ]])
    try_compile(compiler_works "${PROJECT_BINARY_DIR}/probe" "${PROJECT_BINARY_DIR}/probe.cpp"
                CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON NO_CACHE)
  endif()
endif()
if(compiler_works)
  find_package(Python COMPONENTS Interpreter Development.Module)
  set(compiler_works ${Python_Development.Module_FOUND})
  set(reason "Python's C headers were not found when gramfit was installed")
endif()
if(NOT compiler_works)
  message(WARNING "The cpp backend is left out: ${reason}.")
  file(WRITE "${PROJECT_BINARY_DIR}/_cpp.py" "raise ImportError(\"${reason}\")\n")
  install(FILES "${PROJECT_BINARY_DIR}/_cpp.py" DESTINATION gramfit)
endif()
