"""Builders of checkpoint directories for the upload and adapter tests."""

import json

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_zero_adapter(base_directory, output_directory):
    """Saves an untrained LoRA, which leaves the weights of `base_directory` unchanged."""
    model = AutoModelForCausalLM.from_pretrained(base_directory)
    get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(output_directory)
    return output_directory


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
