#include "convert.hpp"

namespace gramfit::bindings {
namespace {

const Submodule* submodules = nullptr;

}  // namespace

Submodule::Submodule(const char* name, void (*bind)(py::module_&)) noexcept
    : name(name), bind(bind), next(std::exchange(submodules, this)) {}

}  // namespace gramfit::bindings

PYBIND11_MODULE(_cpp, module) {
  using namespace gramfit::bindings;
  for (const Submodule* submodule = submodules; submodule != nullptr; submodule = submodule->next) {
    py::module_ python_module = module.def_submodule(submodule->name);
    submodule->bind(python_module);
  }
}
