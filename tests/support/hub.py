"""The real model that tests use. It is downloaded from the Hugging Face hub once."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN = f"hf:{SMALL_MODEL}"
