"""What needs a checkout, and so is not in the wheel. The scripts run it."""
