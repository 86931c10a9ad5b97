"""Drop-ins for model runners."""
