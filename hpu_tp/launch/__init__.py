"""Starting ranks, and handing them a job."""
