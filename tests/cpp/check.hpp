#pragma once

// A test program is a list of `TEST(name) { ... }`. Each runs on every instruction set.

#include <algorithm>
#include <cmath>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/dispatch.hpp"

namespace check {

struct Test {
  Test(const char* name, void (*run)()) noexcept : name(name), run(run), next(first) {
    first = this;
  }

  static inline const Test* first = nullptr;
  const char* name;
  void (*run)();
  const Test* next;
};

inline void require(bool condition, const std::string& expression, int line) {
  if (!condition) throw std::logic_error("line " + std::to_string(line) + ": " + expression);
}

inline bool is_near(double value, double expected, double tolerance = 1e-12) {
  return std::abs(value - expected) <= tolerance * std::max(std::abs(expected), 1e-300) ||
         (expected == 0 && std::abs(value) <= tolerance);
}

// The message of the Error that `call` throws, or an empty string.
template <class Error = std::invalid_argument, class Call>
std::string get_error_message(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

inline int run_all_tests() {
  int passed = 0;
  int failed = 0;
  for (const auto isa : gramfit::detail::list_available_isas()) {
    gramfit::detail::set_active_isa(gramfit::detail::get_isa_name(isa));
    for (const Test* test = Test::first; test != nullptr; test = test->next) {
      try {
        test->run();
        ++passed;
      } catch (const std::exception& error) {
        std::cout << test->name << " on " << gramfit::detail::get_isa_name(isa) << ": "
                  << error.what() << "\n";
        ++failed;
      }
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace check

#define TEST(name)                                     \
  static void name();                                  \
  static const check::Test name##_test(#name, (name)); \
  static void name()

#define CHECK(...) check::require((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define CHECK_THROWS(call, text) \
  CHECK(check::get_error_message([&] { (void)(call); }).find(text) != std::string::npos)

// NOLINTNEXTLINE(misc-definitions-in-headers,bugprone-exception-escape): one source per program
int main() { return check::run_all_tests(); }
