PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark

install: .venv/installed

demo: .venv/installed
	$(BIN)/python demo/run.py $(if $(TRAIN),--train="$$TRAIN") $(ARGS)

test: .venv/dev-installed .venv-tf219/installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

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

.venv/dev-installed: requirements-dev.txt .venv/installed
	$(BIN)/pip install --quiet --use-pep517 -r $<  # seqeval fails to build the older way
	touch $@

.venv-tf219/installed: tests/export/requirements-tf219.txt
	$(call environment,$(@D),$<)
	touch $@

.venv-peers/installed: benchmarks/requirements.txt
	$(call environment,$(@D),$<)
	touch $@
