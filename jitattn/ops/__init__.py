"""The built-in operators. Modules here import torch only inside functions, so planning needs none."""
