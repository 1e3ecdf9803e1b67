"""The real models that tests use. Each is downloaded from the Hugging Face hub once."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN = f"hf:{SMALL_MODEL}"
SMALL_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
