"""Other libraries' training loops on an Engine: transformers' `Trainer`, and Lightning's."""
