"""Training and fine-tuning of grounding models."""
