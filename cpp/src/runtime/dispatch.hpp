#pragma once

#include <string_view>
#include <vector>

#include "runtime/target.hpp"

#ifndef GRAMFIT_X86
#error "The build must define GRAMFIT_X86 as 0 or 1, or only the portable kernels would run."
#endif

namespace gramfit::detail {

// Returns the widest supported instruction set, unless GRAMFIT_ISA or `set_active_isa` overrides
// it.
Isa get_active_isa();
void set_active_isa(std::string_view name);
std::string_view get_isa_name(Isa isa);
std::vector<Isa> list_available_isas();

// Calls call.template operator()<isa>() for the active instruction set.
template <class Call>
decltype(auto) dispatch(Call&& call) {
#if GRAMFIT_X86
  switch (get_active_isa()) {
    case Isa::avx512:
      return call.template operator()<Isa::avx512>();
    case Isa::avx2:
      return call.template operator()<Isa::avx2>();
    case Isa::portable:
      break;
  }
#endif
  return call.template operator()<Isa::portable>();
}

}  // namespace gramfit::detail
