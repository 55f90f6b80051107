# Every target installs what it needs, into .venv and .tools. Linux and Python 3.11 to 3.14.
PYTHON ?= python3
REGISTRY ?= localhost
BIN := .venv/bin
VENV := .venv/.installed
VERSION := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' tuner_image/moetune/_base/version.py)

.PHONY: demo demo-gpu test test-unit lint prepare crds images push publish constraints bench-acceptance bench-search bench-fleet bench-tenants clean

demo: $(VENV)
	$(BIN)/python -m hack.prepare cluster
	$(BIN)/python -m hack.demo

# Needs one GPU, and a Python with vLLM: ARGS="--python /path/to/python".
demo-gpu: $(VENV)
	$(BIN)/python -m hack.prepare cluster
	$(BIN)/python -m hack.demo_gpu $(ARGS)

# All that the tests download is fetched first, so the tests themselves stay on loopback.
# In their own order, the files that share a cluster run together, and it starts only once.
# Those mostly wait, so three processes fit on two cores.
test: prepare
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# These need no engine, cluster or image, and start neither Ray nor MinIO.
test-unit: $(VENV)
	$(BIN)/pytest -n 2 tests/unit tests/benchmarks $(ARGS)

prepare: $(VENV)
	$(BIN)/python -m hack.prepare cluster engines wheels promtool sandbox

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

crds: $(VENV)
	$(BIN)/python -m moetune_operator._resource.crd crds charts/moetune/files
	sed -i -E 's/^(version|appVersion):.*/\1: "$(VERSION)"/' charts/moetune/Chart.yaml

images:
	docker build -t $(REGISTRY)/moetune-operator:$(VERSION) .
	docker build -t $(REGISTRY)/moetune-tuner:$(VERSION) -f tuner_image/Dockerfile .
	docker build -t $(REGISTRY)/moetune-plugin:$(VERSION) -f vllm_plugin/Dockerfile .

push: images
	docker push $(REGISTRY)/moetune-operator:$(VERSION)
	docker push $(REGISTRY)/moetune-tuner:$(VERSION)
	docker push $(REGISTRY)/moetune-plugin:$(VERSION)

# The published chart names the published images.
publish:
	@test "$(TAG)" = v$(VERSION) || { echo 'TAG is "$(TAG)", but this is v$(VERSION).' >&2; exit 1; }
	$(MAKE) push
	rm -rf dist && mkdir dist && cp -r charts/moetune dist/
	sed -i 's|repository: moetune-|repository: $(REGISTRY)/moetune-|' dist/moetune/values.yaml
	helm package dist/moetune --destination dist
	helm push dist/moetune-$(VERSION).tgz oci://$(REGISTRY)/charts

constraints: $(VENV)
	head -1 constraints.txt > .venv/constraints.txt
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate >> .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

bench-acceptance: $(VENV)
	$(BIN)/python -m benchmarks.acceptance

bench-search: $(VENV)
	$(BIN)/python -m benchmarks.search_quality recordings/*.json.gz

bench-fleet: $(VENV)
	@$(BIN)/python -m hack.prepare cluster
	@$(BIN)/python -m benchmarks.fleet

bench-tenants: $(VENV)
	@$(BIN)/python -m hack.prepare cluster
	@$(BIN)/python -m benchmarks.tenants

clean:
	rm -rf .venv .tools

$(VENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@
