source: HuggingFaceTB/SmolLM2-135M
