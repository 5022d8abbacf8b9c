#include "runtime/dispatch.hpp"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace gramfit::detail {
namespace {

Isa parse_isa(std::string_view name) {
  std::string choices;
  for (const Isa isa : list_available_isas()) {
    if (name == get_isa_name(isa)) return isa;
    choices += (choices.empty() ? "" : ", ") + std::string(get_isa_name(isa));
  }
  throw std::invalid_argument("GRAMFIT_ISA must be one of " + choices +
                              " on this processor, not '" + std::string(name) + "'.");
}

std::atomic<Isa>& get_isa_storage() {
  static std::atomic<Isa> isa = [] {
    const char* forced = std::getenv("GRAMFIT_ISA");
    return forced != nullptr && *forced != '\0' ? parse_isa(forced) : list_available_isas().front();
  }();
  return isa;
}

}  // namespace

Isa get_active_isa() { return get_isa_storage().load(std::memory_order_relaxed); }

void set_active_isa(std::string_view name) { get_isa_storage() = parse_isa(name); }

std::string_view get_isa_name(Isa isa) {
  if (isa == Isa::avx512) return "avx512";
  return isa == Isa::avx2 ? "avx2" : "portable";
}

std::vector<Isa> list_available_isas() {
  std::vector<Isa> supported;
#if GRAMFIT_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    supported.push_back(Isa::avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    supported.push_back(Isa::avx2);
#endif
  supported.push_back(Isa::portable);
  return supported;
}

}  // namespace gramfit::detail
