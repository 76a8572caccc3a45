PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark benchmark-fitting benchmark-tasks benchmark-pretraining benchmark-serving benchmark-limits benchmark-reading benchmark-stock benchmark-lite benchmark-students soak accuracy accuracy-precisions

install: .venv/installed

demo: .venv/installed
	$(BIN)/python demo/run.py $(if $(TRAIN),--train="$$TRAIN") $(ARGS)

test: .venv/dev-installed .venv-tf219/installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bert_tf export serving

benchmark: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

benchmark-fitting: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/fitting.py $(ARGS)

benchmark-tasks: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/tasks.py $(ARGS)

benchmark-pretraining: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/pretraining.py $(ARGS)

benchmark-serving: .venv/installed
	$(BIN)/python benchmarks/serving.py $(ARGS)

benchmark-limits: .venv/installed
	$(BIN)/python benchmarks/limits.py $(ARGS)

benchmark-reading: .venv/dev-installed
	$(BIN)/python benchmarks/reading.py $(ARGS)

benchmark-stock: .venv/installed
	$(BIN)/python benchmarks/stock.py $(ARGS)

benchmark-lite: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/lite.py $(ARGS)

benchmark-students: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/students.py $(ARGS)

soak: .venv/installed
	$(BIN)/python benchmarks/soak.py $(ARGS)

accuracy: .venv/installed
	$(BIN)/python benchmarks/accuracy.py $(ARGS)

accuracy-precisions: .venv/installed
	$(BIN)/python benchmarks/precisions.py $(ARGS)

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
