# DATA is the directory of real images and labels that the shipped models were trained and measured
# on; docs/results.md describes it. DATA_ROOT holds the full datasets, for the papers' tables.
DATA ?= ../shared/data
# Development needs the interpreter of .python-version. The demo takes any supported one.
PYTHON ?= python$(shell cat .python-version)
DEMO_PYTHON ?= python3
BIN := .venv/bin
PPGN := $(BIN)/ppgn
READY := .venv/ready
OUT ?= out
export DATA

SHIPPED := default accurate fast sot
TABLES := ppgn-1 ppgn-2 ppgn-3 ppgn-4 sot-1 sot-2 sot-3 sot-4 sot-5 sot-6 sot-7

.PHONY: demo test test-offline lint bench gpu-check results weights all-weights weights-parser weights-aoanet captions scenes ablations learning-curve

$(READY): pyproject.toml
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) is not on PATH; install it, or set PYTHON"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

.venv-demo/ready: pyproject.toml
	$(DEMO_PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -e '.[demo]'
	touch $@

DEMO_ENV := $(if $(wildcard $(READY)),.venv,.venv-demo)
demo: $(DEMO_ENV)/ready
	mkdir -p $(OUT)
	$(DEMO_ENV)/bin/python examples/demo_photo.py $(OUT)/photo.jpg
	$(DEMO_ENV)/bin/ppgn locate $(OUT)/photo.jpg "the woman in orange" "where is the cup?" \
		"second cat from the left" "a dog" --draw $(OUT)/demo.jpg --overwrite
	@echo "The boxes are drawn in $(OUT)/demo.jpg"

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-offline: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 -m "not downloads"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet -e '.[dev,bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)

# Installs and downloads nothing, so it takes whichever Python has the `dev` extra.
CHECK := HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	$(CHECK) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'there is no CUDA device')"
	$(CHECK) -m pytest -m gpu
	$(CHECK) benchmarks/run.py --random-weights agreement papers latency throughput training

results: $(READY)
	$(BIN)/python benchmarks/results.py $(DATA) $(ARGS)

TRAINING_DATA := $(addprefix $(DATA)/,refcoco/train.jsonl coco/expressions_train.jsonl \
	refcoco/instances_train.json coco/instances_train.json)

weights: weights-default

all-weights: weights-parser $(SHIPPED:%=weights-%) weights-aoanet

weights-parser: $(READY)
	$(BIN)/python recipes/train_parser.py $(DATA)/coco/layouts_train.jsonl.gz ppgn/weights/parser.safetensors

# SigLIP has no part in training stage 1 and the ranker, so `accurate` takes `default`'s.
START = --preset $*
weights-accurate: START = --from default --set stages=reasoner --set reasoner.crops=3 --set preset=accurate \
	--set "about=the same, with the best boxes' crops scored by SigLIP 2"
$(SHIPPED:%=weights-%): weights-%: $(READY)
	OMP_NUM_THREADS=1 $(PPGN) train $(TRAINING_DATA) $(START) --skip-bad-rows --overwrite -o $(OUT)/$*
	mkdir -p ppgn/weights/$*
	cp $(OUT)/$*/*.json $(OUT)/$*/model.safetensors ppgn/weights/$*

CAPTIONS := $(DATA)/flickr8k/captions

weights-aoanet: $(READY)
	$(PPGN) train $(CAPTIONS)_train.csv --set self_critical=null --overwrite -o $(OUT)/aoanet-xe
	$(PPGN) train $(CAPTIONS)_train.csv --from $(OUT)/aoanet-xe --set train=null --overwrite -o $(OUT)/aoanet
	mkdir -p aoanet/weights/aoanet
	cp $(OUT)/aoanet/*.json $(OUT)/aoanet/model.safetensors aoanet/weights/aoanet

# The captioner's table; run weights-aoanet first.
captions: $(READY)
	$(PPGN) train $(CAPTIONS)_train.csv --set self_critical=null --set graph=null --overwrite -o $(OUT)/aoanet-no-graph
	for model in aoanet-no-graph aoanet-xe aoanet; do $(PPGN) benchmark $(CAPTIONS)_val.csv --model $(OUT)/$$model || exit; done

scenes: $(READY)
	$(BIN)/python recipes/scenes.py $(OUT)/scenes

learning-curve: $(READY)
	$(BIN)/python recipes/learning_curve.py $(DATA) $(OUT)/learning-curve 25 50 100

ablations: $(READY)
	$(BIN)/python recipes/ablations.py $(DATA) $(OUT)/ablations $(ARGS)

$(TABLES:%=table-%): table-%: $(READY)
	$(BIN)/python recipes/tables.py $* --data-root "$(DATA_ROOT)" --output $(OUT)/tables $(ARGS)
