# Two real llama.cpp servers behind `tokenclock up`. The downloads are large, so CI leaves it out.

LINT_TARGETS += lint-converter
SDK_PYTHON_FILES += testbed/real/servers.py testbed/real/test_llama_cpp.py

REAL := $(CACHE)/real
REAL_CHECKPOINT := HuggingFaceTB/SmolLM2-135M-Instruct
CONVERTER_READY := $(REAL)/converter/installed
# Name your own in the environment, and they are not downloaded.
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(REAL)/llama.cpp/bin/llama-server)
REAL_MODEL ?= $(REAL)/smollm2-q8.gguf

.PHONY: test-real lint-converter

test-real: testbed $(SDK_PYTHON_READY) $(LLAMA_SERVER) $(REAL_MODEL) ## Guard two real llama.cpp servers for the openai client, and continue their broken answers
	TOKENCLOCK=$(TOKENCLOCK) LLAMA_SERVER=$(LLAMA_SERVER) REAL_MODEL=$(REAL_MODEL) \
		$(SDK_PYTHON) testbed/real/test_llama_cpp.py

$(REAL)/llama.cpp/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "This needs llama.cpp's llama-server on PATH, or micromamba to get it." >&2; exit 1; }
	@echo "Downloading llama.cpp from conda-forge into $(REAL)/llama.cpp"
	micromamba create --yes --quiet --prefix $(REAL)/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

$(CONVERTER_READY): testbed/real/requirements.txt | $(SDK_PYTHON_READY)
	@echo "Downloading the packages of $< from PyPI into $(@D)"
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	@touch $@

$(REAL)/smollm2-q8.gguf: testbed/real/to_gguf.py $(CONVERTER_READY)
	@echo "Downloading the model $(REAL_CHECKPOINT) (270 MB) from Hugging Face into $(REAL)/checkpoint"
	$(REAL)/converter/bin/hf download $(REAL_CHECKPOINT) --local-dir $(REAL)/checkpoint \
		config.json tokenizer.json tokenizer_config.json model.safetensors
	$(REAL)/converter/bin/python $< $(REAL)/checkpoint $@

lint-converter: $(CONVERTER_READY)
	$(SDK_VENV)/bin/mypy --strict --python-executable $(REAL)/converter/bin/python testbed/real/to_gguf.py
