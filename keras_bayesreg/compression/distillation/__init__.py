"""Knowledge distillation: training a student network to match the original."""
