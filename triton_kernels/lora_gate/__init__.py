"""The gate with LoRA's low-rank updates. `_ops/lora_gate/reference.py` has the formula."""
