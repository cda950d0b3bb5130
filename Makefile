# Each target but test-light builds the environment in .conda/ first, if it is missing or outdated.
ENV := $(CURDIR)/.conda
# Without cached bytecode, every process would compile PyTorch again.
RUN := PATH="$(ENV)/bin:$$PATH" PYTHONDONTWRITEBYTECODE=
READY := .conda/.ready

.PHONY: demo test test-slow test-light lint env gpu-check
demo: $(READY)
	$(RUN) python tools/demo.py

# Each of the two workers gets one thread. tests/engine/test_train_loop.py also trains on several.
# By default, xdist would leave the files with few, long tests for last.
PYTEST := OMP_NUM_THREADS=1 python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
test: $(READY)
	$(RUN) $(PYTEST) -m "not slow"

test-slow: $(READY)
	$(RUN) $(PYTEST) -m slow

# The light install. On Python 3.15, with OpenVINO, it runs each test file without a top-level
# training import, except two that train through commands. On 3.14, with ONNX Runtime, it runs only
# the tests of detection, because `make test` has that Python and runtime too.
TRAINING_MODULES := torch|detectron2|fred\.(config|engine|export|layers|modeling)|(equivariance|model|training)_helpers
LIGHT_TESTS = $(filter-out tests/test_demo.py tests/test_docs.py, \
	$(shell grep -LE '^(import|from) ($(TRAINING_MODULES))' tests/test_*.py tests/*/test_*.py))
run_light_tests = unset FRED_TEST_DATA PYTHONDONTWRITEBYTECODE && python$(1) -m venv --clear .venv \
	&& .venv/bin/pip install --quiet --no-compile --editable . pytest pycocotools \
	&& OMP_NUM_THREADS=1 .venv/bin/python -m pytest -m "not torch" $(2)
test-light: export FRED_TEST_GRAPH = $(CURDIR)/tests/fixtures/graph_format_2.onnx
test-light:
	$(call run_light_tests,3.14,tests/inference/test_runtimes.py tests/pipelines/test_detect.py)
	$(call run_light_tests,3.15,$(LIGHT_TESTS))

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) lint-imports
	$(RUN) mypy

gpu-check: $(READY)
	$(RUN) python benchmarks/gpu_check.py

env: $(READY)

$(READY): environment.yml pyproject.toml tools/make_env.sh
	sh tools/make_env.sh "$(ENV)"
	touch $@
