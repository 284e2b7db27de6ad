MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
OPENAI_PORT ?= 8080
DOCUMENTS ?= examples/rag/documents
# More arguments for the target's command, as in ARGS="--precision int8".
ARGS ?=
# NVIDIA's Triton wheel needs Python 3.12 or older, and the pinned versions 3.11 or newer.
FITS := 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 12))'
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do $$p -c $(FITS) 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
AGENTS := build/agents
RAG := build/rag

# The shell gets these as variables, so that quotes and spaces in them stay text.
override MODEL := $(value MODEL)
export MODEL
export RAG_DOCUMENTS := $(value DOCUMENTS)

.PHONY: serve rag install test lint bench soak census ranks-check image-check dashboard-check agents-check gpu-check

serve: install
	@exec $(BIN)/triton-lm serve "$$MODEL" --openai-port $(OPENAI_PORT) $(ARGS)

rag: install
	@test -d "$$RAG_DOCUMENTS" || { echo "DOCUMENTS: $$RAG_DOCUMENTS is not a folder" >&2; exit 1; }
	$(BIN)/triton-lm build --output $(RAG) HuggingFaceTB/SmolLM2-135M-Instruct \
		sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
	cp -R examples/rag/models/. $(RAG)
	@exec $(BIN)/triton-lm serve --model-repository $(RAG) --openai-port $(OPENAI_PORT) $(ARGS)

install: .venv/installed

# pip would compile on one core. A few of torch's files are for a newer Python, and do not compile.
# Nothing imports the packages' own tests, or transformers' modular_ files.
.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "make needs Python 3.11 or 3.12; name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[server,openai,test]"
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/models/.*/modular_' .venv/lib backend_src || true
	touch $@

# Three processes keep two cores busy, since tests of a server often wait. The plugins are named,
# or pytest would compile anew every package that has one.
test: install
	$(BIN)/pytest --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest -p huggingface_hub \
		--numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint Dockerfile

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks.run $(ARGS)

soak: install
	$(BIN)/python -m tests.mixed_soak $(ARGS)

census: install
	$(BIN)/python -m tests.census $(ARGS)

ranks-check: install
	$(BIN)/python -m tests.namespaces

image-check: install
	$(BIN)/python -m tests.image

dashboard-check: install
	$(BIN)/python -m tests.dashboard

agents-check: install $(AGENTS)/installed
	$(BIN)/python -m tests.agents $(ARGS)

# Node looks for packages beside a script, so the script goes there too.
$(AGENTS)/installed: $(addprefix tests/agents/,package.json requirements.txt scripts/vercel.mjs) constraints.txt
	mkdir -p $(AGENTS)
	cp tests/agents/package.json tests/agents/scripts/vercel.mjs $(AGENTS)
	npm install --prefix $(AGENTS)
	$(PYTHON) -m venv $(AGENTS)/venv
	$(AGENTS)/venv/bin/pip install --constraint constraints.txt --requirement tests/agents/requirements.txt
	touch $@

# Installs nothing, so that it runs offline: in .venv if there is one, else in the active Python.
gpu-check:
	PYTHONPATH="backend_src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 \
		$(firstword $(wildcard $(BIN)/python) python3) -m benchmarks.gpu $(ARGS)
