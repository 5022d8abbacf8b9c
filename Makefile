# Every target makes what it needs, the virtual environment included.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CPP_FILES := $(shell find cpp tests/cpp bench/cpp -name '*.[ch]pp')
EXTENSION_INPUTS := $(filter cpp/%,$(CPP_FILES)) CMakeLists.txt $(wildcard cpp/cmake/*)
INSTALLED := $(VENV)/.gramfit

.PHONY: demo test test-python test-cpp bench lint format asan tsan emulated installs clean

demo: $(INSTALLED) $(VENV)/.group-demo
	$(BIN)/python python/examples/demo.py

test: test-cpp test-python

test-python: $(INSTALLED) $(VENV)/.group-test
	$(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile

# For example: make bench ARGS="--shape 1e6x32"
bench: $(INSTALLED) $(VENV)/.peers $(VENV)/.peers-python314 $(VENV)/.peers-r
	$(BIN)/python -m bench $(ARGS)

# $(call check_cpp,directory,CMake settings,CTest settings)
define check_cpp
	cmake -S . -B build/$(1) -G Ninja -DGRAMFIT_TESTS=ON -DGRAMFIT_STRICT=ON $(2)
	cmake --build build/$(1) --parallel $(JOBS)
	ctest --test-dir build/$(1) --output-on-failure --timeout 600 --parallel $(JOBS) $(3)
endef

CLANG ?= clang++
SANITIZED = -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_BUILD_TYPE=Debug \
	-DCMAKE_CXX_FLAGS_DEBUG="-O1 -gline-tables-only -fno-sanitize-recover=all -fsanitize=$(1)"

test-cpp: $(VENV)/.group-build
	$(call check_cpp,cpp)

comma := ,
asan: $(VENV)/.group-build
	$(call check_cpp,asan,$(call SANITIZED,address$(comma)undefined),-E consumer)

tsan: $(VENV)/.group-build
	$(call check_cpp,tsan,$(call SANITIZED,thread),-E consumer)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. The qemu64 processor has no AVX.
emulated: test-cpp
	$(call check_cpp,aarch64,--toolchain $(abspath cpp/cmake/aarch64.cmake),-E consumer)
	for test in build/cpp/tests/cpp/test_*; do timeout 600 qemu-x86_64 -cpu qemu64 $$test || exit 1; done

installs: $(VENV)/.group-build
	$(BIN)/python tests/project/installs.py

lint: $(VENV)/.group-lint $(VENV)/.group-test
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	cmake -S . -B build/lint -G Ninja -DGRAMFIT_TESTS=ON -DGRAMFIT_PYTHON=ON \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE=$(BIN)/python \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	find cpp tests/cpp -name '*.cpp' -not -path '*/consumer/*' \
		| xargs -P $(JOBS) -n 1 clang-tidy -p build/lint --quiet

format: $(VENV)/.group-lint
	ruff check --fix .
	ruff format .
	clang-format -i $(CPP_FILES)

clean:
	rm -rf build $(VENV)

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml $(VENV)/.pip
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

$(VENV)/.peers: bench/requirements.txt $(VENV)/.group-build
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

# The peers that run in worker processes are optional: the benchmarks skip any that is missing.
$(VENV)/.peers-python314: bench/requirements-python314.txt $(VENV)/.pip
	-python3.14 -m venv --clear $(VENV)/python314 \
		&& $(VENV)/python314/bin/python -m pip install --quiet -r $< && touch $@

$(VENV)/.peers-r: $(VENV)/.pip
	-micromamba create --yes --quiet --prefix $(abspath $(VENV))/r --channel conda-forge \
		r-fixest r-glmnet && touch $@

$(INSTALLED): $(EXTENSION_INPUTS) $(VENV)/.group-build
	$(BIN)/python -m pip install --quiet --no-build-isolation -Cbuild-dir=build/python --editable .
	touch $@
