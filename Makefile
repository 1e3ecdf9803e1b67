PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
NPM := tests/web
DIALOGUES = $(if $(LOCOMO),--locomo $(LOCOMO)) $(if $(BEAM),--beam $(BEAM))

.PHONY: run example test test-all test-quick lint docs bench bench-all wheels constraints release-fixtures

run: .venv/run.done
	@$(BIN)/chatsvc serve $(ARGS)

example: .venv/run.done
	@$(BIN)/python -m examples.shop $(ARGS)

test: .venv/dev.done $(if $(shell command -v npm),$(NPM)/node_modules)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-all:
	$(MAKE) test ARGS="--all $(ARGS)"

test-quick: .venv/dev.done
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal --quick -rfE -q $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/run.done
	$(BIN)/python -m docs.generate

export LOCOMO

bench: .venv/bench.done
	$(BIN)/python -m benchmarks.speed

bench-all: bench $(NPM)/node_modules
	for name in stages streams idle stalls footprint archive knowledge clients faults; do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.cache $(DIALOGUES)
	$(BIN)/python -m benchmarks.recall $(DIALOGUES) $(if $(MORE),--more $(MORE)) --long --plot docs/images/recall.png
	$(if $(and $(LOCOMO),$(BEAM)),$(BIN)/python -m benchmarks.digest_cost $(DIALOGUES))
	$(if $(LOCOMO),$(BIN)/python -m benchmarks.recall_cost $(LOCOMO))
	$(if $(CHATS),$(BIN)/python -m benchmarks.replay $(CHATS))

release-fixtures: .venv/dev.done
	$(BIN)/python -m tests.releases.record $(COMMIT)

wheels: .venv/dev.done
	$(BIN)/python -m tests.deployment.check_wheels

constraints: .venv/dev.done
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --group bench --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o constraints.txt

# It starts afresh until it has succeeded once, so that a failed try with another Python leaves nothing behind.
.venv/pip.done:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "chatsvc needs Python 3.11 or later. Name one, as in: make run PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(INSTALL) "pip>=25.1"
	@touch $@

.venv/run.done: pyproject.toml constraints.txt | .venv/pip.done
	@echo "Installing chatsvc into .venv"
	@$(INSTALL) -e ".[local]"
	@touch $@

.venv/dev.done: .venv/run.done
	$(INSTALL) -e ".[tracing]" --group dev
	@touch $@

.venv/bench.done: .venv/dev.done
	$(INSTALL) --group bench
	@touch $@

$(NPM)/node_modules: $(NPM)/package.json
	cd $(NPM) && npm install --silent --no-audit --no-fund
	@touch $@
