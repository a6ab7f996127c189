PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
IMAGE ?= vlops:$(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' src/vlops/__init__.py)
CUDA_BASE ?= docker.io/nvidia/cuda:13.0.2-base-ubuntu24.04
BUILD = buildah build --layers $(BUILD_OPTIONS)

# For the benchmarks: the folder of real data, and one for the projects that they train.
DATA ?= ../data
WORK ?= ../vlops-benchmarks
BENCH = $(BIN)/python benchmarks

.PHONY: demo test lint bench wheel lock image cuda-image serving-image test-image dist/image

demo: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" vlops demo
	@echo "First run \`source $(BIN)/activate\`, to have vlops on your PATH."

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(WORK)/scored
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[bench]'
	$(BENCH)/data.py $(DATA)
	$(BENCH)/commands.py $(DATA)
	$(BENCH)/extraction.py $(DATA)
	$(BENCH)/precision.py $(WORK)/flickr
	$(BENCH)/fine_tuning.py $(DATA)
	$(BENCH)/pretraining.py $(DATA)
	$(BENCH)/matching.py $(WORK)/mdetr mdetr
	$(BENCH)/matching.py $(WORK)/unit unit
	$(BENCH)/reranking.py $(WORK)/flickr
	$(BENCH)/generation.py $(DATA) $(WORK)/nlx
	$(BENCH)/grounding.py $(DATA) $(WORK)/mdetr
	$(BENCH)/serving.py $(DATA) $(addprefix $(WORK)/,flickr mdetr unit nlx/* others/*)
	$(BENCH)/tables.py

# Trains and scores the models that `bench` times.
$(WORK)/scored: | $(INSTALLED)
	$(BENCH)/flickr8k.py $(DATA) $(WORK)/flickr
	$(BENCH)/mdetr.py $(DATA) $(WORK)/mdetr
	$(BENCH)/unit.py $(DATA) $(WORK)/unit
	$(BENCH)/nlx.py $(DATA) $(WORK)/nlx
	$(BENCH)/serving_models.py $(WORK)
	touch $@

wheel: $(INSTALLED)
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

image: dist/image
	$(BUILD) --file components/Containerfile --tag $(IMAGE) $<

cuda-image: dist/image
	$(BUILD) --file components/Containerfile --tag $(IMAGE)-cuda --build-arg BASE=$(CUDA_BASE) $<

serving-image: dist/image
	$(BUILD) --file infra/Containerfile --tag $(IMAGE)-gpu $<

test-image: image
	container=$$(buildah from --pull-never $(IMAGE)) && trap 'buildah rm $$container' EXIT && \
	buildah run $$container sh -c "$$(cat tests/kubeflow/in_image.sh)"

# All that an image is built from.
dist/image:
	rm -rf $@
	$(PYTHON) -m pip wheel --no-deps --wheel-dir $@ .
	cp requirements.lock $@
	$(PYTHON) -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	extras = project['optional-dependencies']; \
	print(*project['dependencies'], *extras['postgres'], *extras['s3'], sep='\n')" > $@/dependencies.txt

# Pins the newest releases that pyproject.toml allows.
lock:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip list --format freeze --exclude vlops --exclude pip > requirements.lock

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint requirements.lock --editable '.[dev]'
	touch $@
