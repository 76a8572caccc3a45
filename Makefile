PYTHON ?= python$(file < .python-version)
# TensorFlow 2.20 has no build for a later Python. The variable lets pyenv find this one.
PYTHON_TF220 ?= PYENV_VERSION=3.13 python3.13
BIN := .venv/bin

.PHONY: install demo web test lint benchmark

install: .venv/installed

demo: .venv/installed
	$(BIN)/python demo/run.py $(if $(TRAIN),--train="$$TRAIN") $(ARGS)

web: .venv/installed
	$(BIN)/python demo/web/build.py $(ARGS)

# Test packages are installed without bytecode. If none were written, each of the tests' many processes would compile them again.
test: .venv/dev-installed $(if $(shell $(PYTHON_TF220) --version 2>/dev/null),.venv-tf220/installed)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bert_tf export serving
	# import-linter sees export/ and serving/ only where they are installed, inside bert_tf/.
	rm -rf build/layers && mkdir -p build/layers && cp -r bert_tf build/layers && cp -r export serving build/layers/bert_tf
	cd build/layers && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

benchmark: .venv/dev-installed
	$(BIN)/python benchmarks/run.py $(ARGS)

# $(call environment,FOLDER,REQUIREMENTS)
environment = $(PYTHON) -m venv $(1) && $(1)/bin/pip install --quiet -r $(2)

.venv/installed: requirements.txt pyproject.toml
	$(call environment,.venv,$<)
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/dev-installed: requirements-dev.txt tests/requirements-alone.txt .venv/installed
	$(BIN)/pip install --quiet --no-compile --use-pep517 -r $<  # seqeval fails to build the older way
	$(BIN)/pip install --quiet --no-compile --no-deps -r tests/requirements-alone.txt
	touch $@

# A TPU VM's packages, with the plain build of TensorFlow: the TPU build looks for a cloud as it is imported.
.venv-tf220/installed: requirements-tpu.txt pyproject.toml
	$(PYTHON_TF220) -m venv $(@D)
	sed -e 's/^tensorflow-tpu/tensorflow/' -e '/^libtpu/d' $< > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-compile --no-deps -r $(@D)/requirements.txt --editable .
	touch $@

.venv-peers/installed: benchmarks/requirements.txt
	$(call environment,$(@D),$<)
	touch $@
