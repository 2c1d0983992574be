"""What every training run shares: its settings, folder, log and loop."""
